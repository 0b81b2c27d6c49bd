"""Durations and sizes, as people and schedulers write them."""
