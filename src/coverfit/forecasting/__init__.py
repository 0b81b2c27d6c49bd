"""Histories of many series as rows for the fit pipeline, and its bounds back in the labels' units."""
