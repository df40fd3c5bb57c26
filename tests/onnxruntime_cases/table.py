"""How a case is written: inputs, attributes and outputs go by their names in ONNX Runtime's schema."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from support import oracle
from support.operators import Dynamic, operator_model

_generator = np.random.default_rng(0)


@functools.cache
def schemas():
    """By the name in docs/operators.md."""
    return {f"{each.domain}.{each.name}".lstrip("."): each for each in get_all_operator_schema()}


@dataclasses.dataclass
class Case:
    operator: str
    label: str
    given: dict  # inputs and attributes; a variadic input is a tuple
    outputs: tuple = ()  # besides the first
    expected: Callable | None = None  # takes `given`, where ONNX Runtime has no kernel for the CPU or a faulty one
    defined: Callable | None = None  # takes the outputs and `given`, and clears what the schema leaves unspecified
    refused: str = ""
    tolerance: float = 1e-4
    steps: int = 0  # by which codes may differ, where they are rounded in another order

    @property
    def schema(self):
        return schemas()[self.operator]

    def model(self):
        """The model, and the inputs of each run."""
        attributes = dict(self.given)
        operands = []
        for parameter in self.schema.inputs:
            operand = attributes.pop(parameter.name, None)
            operands += operand if isinstance(operand, tuple) else [operand]
        first, *others = (parameter.name for parameter in self.schema.outputs)
        assert set(self.outputs) <= set(others)
        outputs = [first] + [name if name in self.outputs else "" for name in others]
        # ONNX Runtime aborts unless these list their last zero point, if only as empty.
        while operands[-1] is None and self.schema.name not in ("QLinearLeakyRelu", "QLinearSigmoid"):
            operands.pop()
        while not outputs[-1]:
            outputs.pop()
        # Those that ONNX dropped exist only up to opset 9. Each attribute is added here, as one is itself named opset.
        where = {"domain": self.schema.domain} if self.schema.domain else {"opset": 9}
        model, runs = operator_model(self.schema.name, *operands, outputs=outputs, **where)
        model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
        for output in model.graph.output:
            if output.name == "qk":  # ONNX Runtime cannot infer its type
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model, runs

    def given_in(self, run):
        return {name: each.arrays[run] if isinstance(each, Dynamic) else each for name, each in self.given.items()}


def vary(operator, base, changes=None):
    """The case `base`, and one for each of `changes` to it, by label. None takes something away."""
    if f"com.microsoft.{operator}" in schemas():
        operator = f"com.microsoft.{operator}"
    cases = []
    for label, change in ({"plain": {}} | (changes or {})).items():
        given = {name: value for name, value in (base | change).items() if value is not None}
        settings = {field.name: given.pop(field.name) for field in dataclasses.fields(Case)[3:] if field.name in given}
        cases.append(Case(operator, label, given, **settings))
    return cases


def real(*shape, dtype=np.float32):
    return np.asarray(_generator.normal(size=shape)).astype(dtype)


def whole(low, high, *shape, dtype=np.int32):
    return np.asarray(_generator.integers(low, high, shape)).astype(dtype)


def reals(*shapes, dtype=np.float32):
    """An input with each shape in turn."""
    return Dynamic(*(real(*shape, dtype=dtype) for shape in shapes))


def wholes(low, high, *shapes, dtype=np.int32):
    return Dynamic(*(whole(low, high, *shape, dtype=dtype) for shape in shapes))


def int32s(*values):
    return Dynamic(*map(np.int32, values))


def tokens(*widths, dtype=np.float32):
    """Two sequences of five tokens, then one of three."""
    return reals((2, 5, *widths), (1, 3, *widths), dtype=dtype)


def in_half(given):
    """The float32 inputs of a case in float16."""

    def narrow(value):
        if isinstance(value, Dynamic):
            return Dynamic(*map(narrow, value.arrays))
        return value.astype(np.float16) if getattr(value, "dtype", None) == np.float32 else value

    return {name: narrow(value) for name, value in given.items()} | {"tolerance": 2e-2}


def evaluate(op_type, *operands, **attributes):
    """The outputs of one node in ONNX Runtime, as a list."""
    model, runs = operator_model(op_type, Dynamic(operands[0]), *operands[1:], **attributes)
    return list(oracle(model, runs[0]).values())
