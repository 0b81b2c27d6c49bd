"""All that a prediction needs. Nothing here imports PyTorch, LightGBM, scikit-learn or Polars."""
