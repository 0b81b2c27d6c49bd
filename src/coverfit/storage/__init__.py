"""The model file: its bytes, its records, and the migrations from released formats."""
