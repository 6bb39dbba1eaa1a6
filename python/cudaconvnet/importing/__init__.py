"""Models of the hub, of ONNX and of PyTorch, as a cfg with weights; and the way back."""
