"""Nodes of the operators that ONNX Runtime defines, with which to compare Propfan and it."""

from onnxruntime_cases import attention, experts, group_query, layers, linear_attention, products, quantised

FAMILIES = (attention, experts, group_query, layers, linear_attention, products, quantised)
CASES = [case for family in FAMILIES for case in family.CASES]
