"""Checks Propfan on over 200 real architectures with random weights, each at two shapes, against FP32 PyTorch."""
