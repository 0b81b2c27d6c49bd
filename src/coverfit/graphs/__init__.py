"""What a learner leaves behind: formulas in NumPy, traced into float64 ONNX graphs."""
