"""A fitted model, and the three walks through it: predict, export and explain."""
