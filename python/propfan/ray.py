"""A predictor for Ray Data's `map_batches`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from propfan import _arguments
from propfan._build import ModelProto, build_or_load
from propfan._descriptions import Port
from propfan._engine import Engine
from propfan._error import Error
from propfan._types import Array, Buffer, Path, Shape

__all__ = ["Predictor"]


class Predictor:
    """Feeds each input from the column of its name, and returns the other columns with one for each output.

    It keeps nothing between batches, so Ray can repeat a batch on another worker.

    Args:
        model: an engine, or what `propfan.build` or `propfan.load` takes. A path must exist on every node.
        columns: by input name, the column to read instead.
        options: those of `propfan.build` or `propfan.load`. They alone choose the device, even for an engine. The
            default for `threads` is $OMP_NUM_THREADS, which Ray sets to the worker's `num_cpus`.
    """

    def __init__(
        self, model: Engine | Path | Buffer | ModelProto, *, columns: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.setdefault("threads", int(threads))
        self.engine = build_or_load(model.to_bytes() if isinstance(model, Engine) else model, **options)
        self._inputs = self.engine.inputs
        if others := [port.name for port in (*self._inputs, *self.engine.outputs) if port.kind != "tensor"]:
            raise Error("unsupported", f"a column holds tensors, but {others} are sequences")
        self._columns = {port.name: port.name for port in self._inputs}
        renamed = _arguments.by_name("columns", {} if columns is None else columns)
        if not set(renamed) <= set(self._columns):
            raise _arguments.refuse("columns", f"keys among the inputs {list(self._columns)}", list(renamed))
        self._columns |= renamed

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Rows whose shapes differ run in groups of one shape, and keep their order."""
        batch = _arguments.by_name('a batch (batch_format="numpy")', batch)
        kept = {name: column for name, column in batch.items() if name not in self._columns.values()}
        for port in self.engine.outputs:
            if port.name in kept:
                raise Error("invalid_input", f"output '{port.name}' would replace the column of that name; rename that")
        ports = [
            port
            for port in self._inputs
            if not (port.optional or port.has_default) or self._columns[port.name] in batch
        ]
        columns = [(port, self._column(port, batch)) for port in ports]
        if not any(_is_ragged(column) for _, column in columns):
            return kept | self._run({port.name: _typed(port, column) for port, column in columns})

        groups: dict[tuple[Shape, ...], list[int]] = {}
        for row in range(len(columns[0][1])):
            groups.setdefault(tuple(np.shape(column[row]) for _, column in columns), []).append(row)
        results = {port.name: np.empty(len(columns[0][1]), object) for port in self.engine.outputs}
        for rows in groups.values():
            inputs = {port.name: _typed(port, np.stack(list(column[rows]))) for port, column in columns}
            for name, output in self._run(inputs).items():
                for row, value in zip(rows, output, strict=True):
                    results[name][row] = value
        return kept | {name: _dense_if_possible(column) for name, column in results.items()}

    def _column(self, port: Port, batch: Mapping[str, Array]) -> Array:
        name = self._columns[port.name]
        if name not in batch:
            raise Error("invalid_input", f"input '{port.name}' needs the column '{name}'; there are {list(batch)}")
        return np.asarray(batch[name])

    def _run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = self.engine.run(inputs)
        counts = {array.shape[:1] for array in inputs.values()}
        for name, output in outputs.items():
            if {np.shape(output)[:1]} != counts:
                problem = f"output '{name}' has the shape {np.shape(output)}"
                raise Error("unsupported", f"{problem}, but a column needs one entry for each row on its first axis")
        return outputs


def _is_ragged(column: Array) -> bool:
    return column.dtype.kind == "O" and column.size > 0 and isinstance(column.flat[0], np.ndarray | list)


def _dense_if_possible(column: Array) -> Array:
    return np.stack(list(column)) if len({np.shape(value) for value in column}) == 1 else column


def _typed(port: Port, column: Array) -> Array:
    """Ray reads numbers as 64 bits wide. They are rounded to a float type, but must fit an integer type."""
    if port.dtype is None or column.dtype == port.dtype or column.dtype.kind not in "iuf":
        return column
    if "float" in port.dtype.name:
        return column.astype(port.dtype)
    if column.dtype.kind == "f" or port.dtype.kind not in "iu":
        return column  # the engine refuses it by name
    converted = column.astype(port.dtype)
    if not np.array_equal(converted, column):
        raise Error("invalid_input", f"input '{port.name}': the column has values that do not fit {port.dtype}")
    return converted
