"""NumPy, pandas, Polars and plain Python data as tables."""
