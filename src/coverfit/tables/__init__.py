"""Typed columns, and their encoding as the features that a learner sees."""
