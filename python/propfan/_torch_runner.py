"""Runs one graph from `torch.compile` on engines, with PyTorch's memory and current stream."""

import copy
import functools
import operator
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from propfan._build import build
from propfan._engine import Engine
from propfan._error import Error
from propfan._torch_graph import CannotCompile, Parts, export
from propfan._torch_stream import StreamRuns
from propfan._torch_weights import Watch, to_bytes
from propfan._types import Shape

_RANDOM_OPERATORS = {"Bernoulli", "Dropout", "Multinomial"}
_RANDOM_OPERATORS |= {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}

# A build takes far longer than a call, so it does not pay for weights that never stay as they are.
_MOST_CHANGES_IN_A_ROW = 8

_noticed: set[str] = set()


def notice(reason: str) -> None:
    """Once for each reason: a model with graph breaks has many graphs."""
    if reason not in _noticed:
        _noticed.add(reason)
        warnings.warn(f"Propfan leaves a graph to PyTorch: {reason}", stacklevel=2)


class Runner:
    """Exports at its first call. Modules of one class share a graph, so it has an engine for each set of weights."""

    def __init__(self, traced: Any, parts: Parts, options: Mapping[str, Any]) -> None:
        self._traced = traced
        self._parts = parts
        self._options = {"threads": torch.get_num_threads(), **options}
        self._is_frozen = self._options.pop("frozen_weights", False)
        self._weights = [parts.places[index] for index in parts.weights]
        self._pick_weights = _picker(self._weights)
        self._inputs = {f"input_{place}": place for place in sorted(set(parts.places) - set(self._weights))}
        self._lock = threading.Lock()
        self._model: Any = None
        self._is_refused = False
        self._changes_in_a_row = 0
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._captured: list[_Instance] = []  # outdated, but a CUDA graph may still refer to their memory

    def __call__(self, *arguments: Any) -> Any:
        if self._is_refused:
            return self._traced(*arguments)
        weights = self._pick_weights(arguments)
        inputs = {name: _to_input(arguments[place]) for name, place in self._inputs.items()}
        # As unique as `id`, each call of which runs the process's audit hooks.
        key = tuple(map(object.__hash__, weights))
        with self._lock:
            instance = self._instances.get(key)
            results = instance.run_unless_changed(weights, inputs) if instance else None
            if results is not None:
                self._changes_in_a_row = 0
            elif instance := self._renew(key, arguments, inputs):
                results = instance.run(inputs)
        return self._traced(*arguments) if results is None else self._parts.tail(results, arguments)

    def _renew(self, key: tuple[int, ...], arguments: Sequence[Any], inputs: Mapping[str, Any]) -> "_Instance | None":
        if old := self._instances.pop(key, None):
            self._changes_in_a_row += 1
            self._captured += [old] if old.was_captured else []
        weights = {f"input_{place}": arguments[place] for place in self._weights}
        try:
            if self._changes_in_a_row > _MOST_CHANGES_IN_A_ROW:
                raise CannotCompile("its weights change at every call")
            self._model = self._model or self._export(arguments)
            engine = self._build(weights, inputs)
        except CannotCompile as error:
            self._is_refused = True
            self._instances.clear()
            notice(str(error))
            return None
        instances = self._instances
        watch = None if self._is_frozen else Watch(list(weights.values()), torch.get_num_threads())
        instance = instances[key] = _Instance(engine, self._parts, watch)
        instance.owners = [weakref.ref(weight, lambda _: instances.pop(key, None)) for weight in weights.values()]
        return instance

    def _export(self, arguments: Sequence[Any]) -> Any:
        """The ONNX model, with the weights as inputs."""
        parts = self._parts
        # Were one tensor given twice, the exporter would read only one of the two inputs.
        examples = tuple(_distinct(arguments[place]) for place in parts.places)
        names = [f"input_{place}" for place in parts.places]
        program = export(parts.core, examples, dynamic_shapes=parts.dynamic_shapes, input_names=names)
        exported = program.exported_program
        if len(exported.graph_signature.output_specs) != len(parts.dtypes):
            raise CannotCompile("it writes to an input or a buffer")
        model = program.model_proto
        if random := {node.op_type for node in model.graph.node} & _RANDOM_OPERATORS:
            raise CannotCompile(f"it draws random numbers ({min(random)}), which would not follow PyTorch's seed")
        return model

    def _build(self, weights: Mapping[str, Any], inputs: Mapping[str, Any]) -> Engine:
        model = copy.deepcopy(self._model)
        types = {port.name: port.type.tensor_type.elem_type for port in model.graph.input}
        options: dict[str, Any] = self._options | {
            "shapes": {name: tuple(value.shape) for name, value in inputs.items()}
        }
        # An ONNX file holds at most 2 GB. An input with an initializer is a constant to the engine.
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "weights").open("wb") as file:
                for name, weight in weights.items():
                    tensor = model.graph.initializer.add(name=name, data_type=types[name], dims=weight.shape)
                    tensor.data_location = tensor.EXTERNAL
                    place = {"location": "weights", "offset": file.tell(), "length": file.write(to_bytes(weight).data)}
                    for key, value in place.items():
                        tensor.external_data.add(key=key, value=str(value))
            try:
                engine = build(model, device=str(self._parts.device), external_data_dir=folder, **options)
            except Error as error:
                if error.code not in ("unsupported", "invalid_model"):
                    raise
                raise CannotCompile(str(error)) from error
        if [f"torch.{port.dtype}" for port in engine.outputs] != list(map(str, self._parts.dtypes)):
            raise CannotCompile("the exported model gives other types")
        return engine


class _Instance:
    """The engine for one set of weights."""

    def __init__(self, engine: Engine, parts: Parts, watch: Watch | None) -> None:
        self._watch = watch
        self.owners: list[object] = []
        self._context = engine.make_context()
        self._device = parts.device
        self._dtypes = {port.name: dtype for port, dtype in zip(engine.outputs, parts.dtypes, strict=True)}
        # `run` waits for its results, and so can repeat one in which float16 has overflowed.
        self._enqueues = engine.has_exact_output_shapes and engine.precision != "fp16"
        self._runs = StreamRuns(self._context, self._device) if self._enqueues and self._device.type == "cuda" else None

        @functools.lru_cache(256)
        def output_shapes(*inputs: tuple[str, Shape]) -> dict[str, Any]:
            return engine.output_shapes(dict(inputs))

        self._output_shapes = output_shapes

    @property
    def was_captured(self) -> bool:
        return self._runs is not None and self._runs.was_captured

    def run_unless_changed(self, weights: Sequence[Any], inputs: Mapping[str, Any]) -> list[Any] | None:
        if self._watch is None:
            return self.run(inputs)
        if not self._watch.start(weights):
            return None
        if self._runs is None:
            return self.run(inputs) if self._watch.finish() else None
        # The run is queued before the answer is known, so that the GPU has work until the next call.
        try:
            results = self.run(inputs)
        finally:
            is_unchanged = self._watch.finish()
        return results if is_unchanged else None

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if not self._enqueues:
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            results = self._context.run(inputs)
            return [_to_torch(results[name], dtype).to(self._device) for name, dtype in self._dtypes.items()]
        shapes = self._output_shapes(*((name, value.shape) for name, value in inputs.items()))
        outputs = {
            name: torch.empty(shapes[name], dtype=type, device=self._device) for name, type in self._dtypes.items()
        }
        (self._runs or self._context).enqueue(inputs, outputs)
        return list(outputs.values())


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter` is three times as fast as a loop, but gives a tuple only for two places or more."""
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


def _distinct(argument: Any) -> Any:
    return argument.detach() if isinstance(argument, torch.Tensor) else argument


def _to_input(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return np.array(argument)
    return argument.detach() if argument.requires_grad else argument


def _to_torch(result: Any, dtype: Any) -> Any:
    if not isinstance(result, np.ndarray):
        return torch.from_dlpack(result)
    # PyTorch does not take NumPy's arrays of bfloat16.
    return torch.from_numpy(result.view(f"i{result.itemsize}")).view(dtype)
