"""How the catalogue describes an architecture, and seeded inputs for it. Needs NumPy alone."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from bench.inputs import Arrays

Sizes = dict[str, int]  # by the name of a dynamic axis

VOCABULARY = 4099  # larger ones are cut to this, which no tile divides
FIRST_TOKEN = 10  # the ids below are left to special tokens
MOST_PADDING = 20  # less than any sliding window, so that no row of attention is masked entirely


class Cost(IntEnum):
    """The arithmetic in one sample."""

    LIGHT = 0
    MEDIUM = 1  # tens of GFLOP: runs at batches 1 and 2
    HEAVY = 2  # hundreds: also has its reference computed on the GPU, and must need no settling


@dataclass(frozen=True)
class Input:
    """An argument of the model. A name in its shape is a dynamic axis, and the batch axis is implied."""

    name: str
    kind: Literal["signal", "integers", "mask", "uniform"]
    shape: tuple[int | str, ...]
    low: int = 0
    high: int = 1

    def axes(self) -> dict[int, str]:
        return {axis: size for axis, size in enumerate(("batch", *self.shape)) if isinstance(size, str)}

    def make(self, sizes: Sizes) -> np.ndarray:
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in ("batch", *self.shape))
        random = np.random.default_rng([zlib.crc32(self.name.encode()), *shape])
        if self.kind == "integers":
            return random.integers(self.low, self.high, shape)
        if self.kind == "mask":
            padding = np.linspace(0, min(MOST_PADDING, shape[1] // 4), shape[0]).astype(np.int64)
            return (np.arange(shape[1]) < shape[1] - padding[:, None]).astype(np.int64)
        values = _signal(random, shape) if self.kind == "signal" else random.uniform(self.low, self.high, shape)
        # Exact in FP16, so that every precision sees the same numbers.
        return values.astype(np.float16).astype(np.float32)


def _signal(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise at three scales. Pooling would make all samples of plain noise look alike."""
    values = random.standard_normal(shape, dtype=np.float32)
    for block, share in ((16, 1.0), (256, 0.5)):
        coarse = random.standard_normal((*shape[:2], *(-(-size // block) for size in shape[2:])), dtype=np.float32)
        for axis in range(2, len(shape)):
            coarse = coarse.take(np.arange(shape[axis]) // block, axis)
        values += share * coarse
    values /= np.square(values).mean(tuple(range(1, len(shape))), keepdims=True) ** 0.5
    return values


@dataclass(frozen=True)
class Entry:
    name: str
    library: Literal["timm", "torchvision", "transformers", "diffusers"]
    maker: str  # the library's name for the model, or for its class
    inputs: tuple[Input, ...]
    # The two sizes of each dynamic axis but the batch.
    axes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    layers: int = 2  # how many of a run of repeated layers are kept
    part: str = ""  # the submodule or method to call, if not the whole model
    arguments: Mapping[str, Any] = field(default_factory=dict)  # those of the call that are no tensors
    outputs: tuple[str, ...] = ()  # the default is every float tensor that is returned
    # Outputs whose rows a ranking has chosen. Near ties upset its order, so each column is compared sorted. In FP16
    # they upset the choice too, so there these outputs need only be finite.
    ranked: tuple[str, ...] = ()
    dynamo: bool = False  # which exporter is tried first
    tuned: bool = False  # whether tactics are timed
    cost: Cost = Cost.LIGHT

    def shapes(self) -> tuple[Sizes, Sizes]:
        """The sizes that the engine is built for, and others that it must run as well."""
        choices = [(2, 3), (3, 2), (2, 1)] if self.cost == Cost.LIGHT else [(1, 2)]
        axes = {"batch": choices[zlib.crc32(self.name.encode()) % len(choices)], **self.axes}
        return {name: pair[0] for name, pair in axes.items()}, {name: pair[1] for name, pair in axes.items()}

    def is_resized(self) -> bool:
        """Whether the two shapes differ in more than the batch."""
        return any(first != second for first, second in self.axes.values())

    def make_inputs(self, sizes: Sizes) -> Arrays:
        return {port.name: port.make(sizes) for port in self.inputs}

    def effort(self) -> int:
        """Orders entries by the time that they are likely to take."""
        return 2 * self.cost + 2 * self.dynamo + 3 * self.tuned


def label(sizes: Sizes) -> str:
    return "x".join(map(str, sizes.values()))


def signal(name: str, *shape: int | str) -> Input:
    return Input(name, "signal", shape)


def tokens(name: str, *shape: int | str, high: int = VOCABULARY) -> Input:
    return Input(name, "integers", shape, FIRST_TOKEN, high)


def mask(name: str, length: int | str) -> Input:
    return Input(name, "mask", (length,))


def picture(name: str, size: int | tuple[int, int], other: tuple[int, int] | None = None) -> dict[str, Any]:
    """An entry's `inputs` and `axes` for one RGB image. With an `other` size, its height and width are dynamic."""
    height, width = (size, size) if isinstance(size, int) else size
    if other is None:
        return {"inputs": (signal(name, 3, height, width),)}
    axes = {"height": (height, other[0]), "width": (width, other[1])}
    return {"inputs": (signal(name, 3, "height", "width"),), "axes": axes}
