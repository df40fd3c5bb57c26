"""Adds operators written in Python, or held in a plugin."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from propfan import _arguments, _native
from propfan._tensors import Tensor, to_array
from propfan._types import DTYPES, STRING, TYPE_NUMBERS, WIDENED, Array, Path, Shape

Attributes: TypeAlias = dict[str, Any]
ShapeRule: TypeAlias = Callable[[list[Any], Attributes], Sequence[tuple[Any, Sequence[int | None]]]]
CpuFunction: TypeAlias = Callable[[list[Any], Attributes], Sequence[Array]]
CudaFunction: TypeAlias = Callable[[list[Any], list[Tensor], Attributes, int], object]
Inputs: TypeAlias = list[_native.Tensor | None]


def register_operator(
    domain: str, name: str, *, shapes: ShapeRule, cpu: CpuFunction | None = None, cuda: CudaFunction | None = None
) -> None:
    """Adds an operator for the whole process. An input that a node leaves out is None in all three functions.

    Args:
        shapes: `(inputs, attributes)` gives a `(dtype, shape)` for each output from those of the inputs. It is called
            when a model is built, where a dynamic size is None, and before every run with the actual sizes.
        cpu: `(inputs, attributes)` gives a list of arrays from a list of arrays.
        cuda: `(inputs, outputs, attributes, stream)` starts work that fills the outputs, on the CUDA stream with that
            handle. The tensors are `propfan.Tensor`s that must not be kept.
    """
    for label, function in {"shapes": shapes, "cpu": cpu, "cuda": cuda}.items():
        if not (callable(function) or (function is None and label != "shapes")):
            raise _arguments.refuse(label, "a function", function)

    def apply_rule(inputs: list[tuple[int, Shape]], attributes: Attributes) -> list[tuple[int, list[int]]]:
        types = [
            (DTYPES[number], tuple(None if size < 0 else size for size in shape)) if number else None
            for number, shape in inputs
        ]
        return [
            (TYPE_NUMBERS[np.dtype(dtype)], [-1 if size is None else operator.index(size) for size in shape])
            for dtype, shape in shapes(types, _readable(attributes))
        ]

    def run_on_cpu(inputs: Inputs, outputs: list[_native.Tensor], attributes: Attributes, _stream: int) -> None:
        assert cpu is not None
        # Copies, since the function may keep its arguments or write to them.
        results = cpu([None if x is None else to_array(x).copy() for x in inputs], _readable(attributes))
        if not isinstance(results, list | tuple) or len(results) != len(outputs):
            raise TypeError(f"expected a list of {len(outputs)} arrays, got {results!r:.80}")
        for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
            _fill(index, output, np.asarray(result))

    def run_on_gpu(inputs: Inputs, outputs: list[_native.Tensor], attributes: Attributes, stream: int) -> None:
        assert cuda is not None
        tensors = [None if x is None else Tensor(x) for x in inputs]
        cuda(tensors, [Tensor(y) for y in outputs], _readable(attributes), stream)

    _native.register_operator(
        _arguments.text("domain", domain),
        _arguments.text("name", name),
        apply_rule,
        None if cpu is None else run_on_cpu,
        None if cuda is None else run_on_gpu,
    )


def load_plugin(path: Path) -> None:
    """Loads a shared library that registers custom operators."""
    _native.load_plugin(_arguments.path("path", path))


def _readable(attributes: Attributes) -> Attributes:
    return {
        name: to_array(value).copy() if isinstance(value, _native.Tensor) else value
        for name, value in attributes.items()
    }


def _fill(index: int, output: _native.Tensor, result: Array) -> None:
    dtype = DTYPES[output.type]
    if output.type == STRING:
        raise TypeError(f"output {index}: an operator written in Python cannot give strings")
    if (result.dtype, result.shape) != (dtype, output.shape):
        raise TypeError(f"output {index} is {result.dtype} {result.shape}; the shape rule gave {dtype} {output.shape}")
    if result.size:
        np.ndarray(output.shape, WIDENED.get(output.type, dtype), output)[...] = result
