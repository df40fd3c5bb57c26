"""Nodes of the operators that ONNX Runtime defines, with which to compare Propfan and it."""

from onnxruntime_cases import attention, group_query, layers, linear_attention, products, quantised

CASES = [
    case for family in (attention, group_query, layers, linear_attention, products, quantised) for case in family.CASES
]
