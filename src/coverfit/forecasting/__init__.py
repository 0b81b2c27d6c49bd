"""A forecaster's fit, and what it does with a history that has grown."""
