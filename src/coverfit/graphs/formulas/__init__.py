"""What the built-in learners fit, as traceable NumPy code.

Learners turn these into graphs, and so does the reader of format 1, whose files hold their parameters.
"""
