"""From torch, ONNX and scikit-learn to an ensemble of one. Each framework loads only when it is needed."""
