"""Plain records that describe devices and the parts of an engine."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from propfan import _native
from propfan._types import DTYPES, Shape


@dataclass(frozen=True)
class Port:
    """An input or output of an engine."""

    name: str
    kind: Literal["tensor", "sequence"]
    optional: bool
    """Whether it may be None or left out."""
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    """A dynamic size is its name, or None if it has none. The whole is None if even the rank is dynamic."""
    range: tuple[Shape, Shape, Shape] | None
    """Of an input: the least, the usual and the greatest shape that the engine is tuned for."""
    values: tuple[Shape, Shape, Shape] | None = None
    """Likewise for the elements of an input that holds sizes."""
    format: str | None = None
    """If it differs from the model's; `dtype`, `shape` and `range` follow it."""
    has_default: bool = False
    """Whether an input may be left out, since the model has a value for it."""


@dataclass(frozen=True)
class EngineInfo:
    """How an engine was made."""

    built_by: str
    tuned_for: tuple[str, ...]
    """The devices whose tactics and kernels it holds."""
    profiles: tuple[dict[str, tuple[Shape, Shape, Shape]], ...]
    """For each, the inputs' ranges."""
    workspace_bytes: int


@dataclass(frozen=True)
class Layer:
    """One step of the program that runs on the device."""

    kind: str
    detail: str
    """What it computes, with what was fused into it."""
    tactic: str
    """How it computes that at the usual shapes."""
    sources: tuple[str, ...]
    """The ONNX nodes that it stands for."""
    on_host: bool


@dataclass(frozen=True)
class LayerTime:
    """What one layer costs in one run of the model."""

    layer: Layer
    milliseconds: float
    """Over all its calls: the median of the runs."""
    calls: int
    """More than 1 inside a Loop."""
    bytes: float = 0
    """What it must read and write."""
    operations: float = 0
    """The multiplications and additions of its products."""


@dataclass(frozen=True)
class DeviceInfo:
    """A processor of this machine."""

    device: str
    """What to pass as `device`, such as "cuda:0"."""
    name: str
    details: str
    memory_bytes: int
    problem: str
    """Why it cannot be used; empty if it can."""


def devices() -> list[DeviceInfo]:
    """The CPU and every GPU of this machine, usable or not."""
    return [DeviceInfo(*fields) for fields in _native.devices()]


def to_port(fields: "_native.PortFields") -> Port:
    name, is_sequence, optional, type_number, sizes, dim_names, shape_range, values, io_format, has_default = fields
    names = dict(enumerate(dim_names))
    shape = None if sizes is None else tuple(n if n >= 0 else names.get(axis) or None for axis, n in enumerate(sizes))
    kind: Literal["tensor", "sequence"] = "sequence" if is_sequence else "tensor"
    ranges = [given if any(given) else None for given in (shape_range, values)]
    return Port(
        name, kind, optional, DTYPES.get(type_number), shape, ranges[0], ranges[1], io_format or None, has_default
    )
