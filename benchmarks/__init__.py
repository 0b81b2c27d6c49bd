"""Benchmarks. Run each as `python -m benchmarks.<name>` from the project's root."""
