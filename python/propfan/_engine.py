"""A compiled model."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from propfan import _arguments, _native
from propfan._context import Context, Event
from propfan._context_pool import ContextPool
from propfan._descriptions import EngineInfo, Layer, Port, to_port
from propfan._types import Shape


class Engine:
    """A model compiled for one device; `build` and `load` make one. Any number of threads may use it at once."""

    __module__ = "propfan"

    def __init__(self, engine: _native.Engine, load: Callable[..., "Engine"]) -> None:
        self._engine = engine
        self._load = load
        self._pool = ContextPool()

    def run(
        self, inputs: Mapping[str, Any], *, timeout: float | None = None, cancel: Event | None = None
    ) -> dict[str, Any]:
        """As `Context.run`, on a context that no other thread is using."""
        return self._pool.run(self.make_context, inputs, timeout, cancel)

    def release_memory(self) -> None:
        """Frees now what `run` keeps for later runs. `run` itself frees what recent runs have not needed."""
        self._pool.release_memory()

    def make_context(self) -> Context:
        """New buffers and state over the same weights."""
        return Context(self._engine.make_context(), self.inputs, self.outputs)

    def clone(self, device: str) -> "Engine":
        """An engine on that device with the same options and ranges. On the same device, it shares the weights."""
        return Engine(self._engine.clone(str(device)), partial(self._load, device=str(device)))

    def output_shapes(self, inputs: Mapping[str, Sequence[int]]) -> dict[str, tuple[int | None, ...] | None]:
        """The outputs' shapes for inputs of these shapes.

        A size that depends on data is an upper bound, or None if it has none; so is a shape of unknown rank.
        """
        return {
            name: None if shape is None else tuple(size if size >= 0 else None for size in shape)
            for name, shape in self._engine.output_shapes(_shapes(inputs)).items()
        }

    @property
    def has_exact_output_shapes(self) -> bool:
        """Whether every output is a tensor whose shape follows from the inputs' shapes alone."""
        return self._engine.has_exact_output_shapes()

    def scratch_bytes(self, inputs: Mapping[str, Sequence[int]]) -> int:
        """What `Context.set_scratch` needs for inputs of these shapes."""
        return self._engine.scratch_bytes(_shapes(inputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an engine file. It replaces `path` whole or not at all."""
        self._engine.save(_arguments.path("path", path))

    def to_bytes(self) -> bytes:
        """What `save` would write."""
        return self._engine.to_bytes()

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._engine.device()

    @property
    def precision(self) -> str:
        """What it was built with, such as "model" or "fp16"."""
        return self._engine.precision()

    @property
    def info(self) -> EngineInfo:
        """How it was made, and the ranges of all its profiles."""
        built_by, tuned_for, count, workspace_bytes = self._engine.info()
        profiles = (map(to_port, self._engine.inputs(profile)) for profile in range(count))
        ranges = tuple({port.name: port.range for port in ports if port.range} for ports in profiles)
        return EngineInfo(built_by, tuned_for, ranges, workspace_bytes)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """In the model's order, with the ranges of the first profile."""
        return tuple(map(to_port, self._engine.inputs(0)))

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        """In the model's order."""
        return tuple(map(to_port, self._engine.outputs()))

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The steps that run on the device, which show what was fused."""
        return tuple(Layer(*fields) for fields in self._engine.layers())

    @property
    def weight_bytes(self) -> int:
        """The size of its weights."""
        return self._engine.weight_bytes()

    def __reduce__(self) -> tuple[Callable[..., "Engine"], tuple[bytes]]:
        """A pickle holds the engine file and the options as they were given: with no `device`, the reader chooses."""
        return self._load, (self.to_bytes(),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<propfan.Engine on {self.device}: ({inputs}) -> ({outputs})>"


def _shapes(inputs: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    shapes = {}
    for name, shape in _arguments.by_name("inputs", inputs).items():
        if not isinstance(shape, Sequence):
            raise _arguments.refuse(f"input '{name}'", "a shape", shape)
        shapes[name] = tuple(_arguments.count(f"input '{name}'", size) for size in shape)
    return shapes
