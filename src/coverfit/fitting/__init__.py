"""From a user's arguments and rows to a model that keeps its promise."""
