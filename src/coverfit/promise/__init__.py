"""All counting, once: ranks, order statistics, offsets and the certificate."""
