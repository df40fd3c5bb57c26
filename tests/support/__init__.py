"""Helpers for making small ONNX models and checking Propfan's results against an oracle."""

from support.compare import assert_close, check, oracle, relative_error
from support.models import make_model, node, node_model, parse_model, random_array
from support.paths import BUILD, ROOT

__all__ = [
    "BUILD",
    "ROOT",
    "assert_close",
    "check",
    "make_model",
    "node",
    "node_model",
    "oracle",
    "parse_model",
    "random_array",
    "relative_error",
]
