"""Histories of many series as rows for a model: periods, smoothed baselines and features."""
