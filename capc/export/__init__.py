"""A saved model in forms that need no capc: an ONNX file, and a linear model's coefficients."""
