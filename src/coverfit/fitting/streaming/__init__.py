"""Fitting rows that do not fit in memory, in one process or many."""
