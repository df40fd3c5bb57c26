"""Seeded random ONNX graphs, and a check of engines against ONNX Runtime on them."""

from random_graphs.check import check_seed

__all__ = ["check_seed"]
