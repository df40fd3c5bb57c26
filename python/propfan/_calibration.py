"""The ranges of a model's tensors: measuring them, and keeping them in files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from propfan import _arguments, _native
from propfan._tensors import borrow_input


class TensorRange(NamedTuple):
    """The values of a tensor. `channels` has the greatest magnitude at each index of its last axis, if known."""

    low: float
    high: float
    channels: tuple[float, ...] = ()


TensorRange.__module__ = "propfan"
Ranges: TypeAlias = Mapping[str, float | Sequence[Any]]

# In the order of the library's enumeration.
Format = Literal["json", "tensorrt"]


def read_calibration(path: str | os.PathLike[str] | bytes) -> dict[str, TensorRange]:
    """Reads a TensorRT calibration cache, or ONNX Runtime's calibration.cache or calibration.json: a file, or bytes."""
    return _named(_native.read_calibration(path if isinstance(path, bytes) else _arguments.path("path", path)))


def write_calibration(path: str | os.PathLike[str], calibration: Ranges) -> None:
    """Writes JSON if `path` ends in ".json", else a TensorRT cache, which keeps only each greatest magnitude."""
    _native.write_calibration(_arguments.path("path", path), checked_ranges(calibration))


def calibration_to_bytes(calibration: Ranges, format: Format = "json") -> bytes:
    """What `write_calibration` would write."""
    if format not in get_args(Format):
        raise _arguments.refuse("format", f"one of {get_args(Format)}", format)
    return _native.calibration_to_bytes(checked_ranges(calibration), get_args(Format).index(format))


def checked_ranges(calibration: Ranges | str | os.PathLike[str] | bytes) -> dict[str, TensorRange]:
    if isinstance(calibration, str | os.PathLike | bytes):
        return read_calibration(calibration)
    return {name: _range(name, value) for name, value in _arguments.by_name("calibration", calibration).items()}


def measure(
    source: str | bytes, samples: Iterable[Mapping[str, Any]], method: str, options: dict[str, Any]
) -> dict[str, TensorRange]:
    """Holds one sample at a time. `options` are those of a build."""
    method_number = _native.calibration_method(_arguments.text("method", method))
    calibrator = _native.calibrator(source, options)
    for done, sample in enumerate(samples):
        if options["progress"] is not None:
            options["progress"]("calibrating", done, 0)
        calibrator.add({name: _value(name, value) for name, value in sample.items()})
    return _named(calibrator.ranges(method_number))


def _named(ranges: dict[str, tuple[float, float, tuple[float, ...]]]) -> dict[str, TensorRange]:
    return {name: TensorRange(*fields) for name, fields in ranges.items()}


def _range(name: str, value: Any) -> TensorRange:
    try:
        is_number = not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0
        low, high, *rest = (-value, value) if is_number else value
        (channels,) = rest or [()]
        return TensorRange(float(low), float(high), tuple(map(float, channels)))
    except (TypeError, ValueError):
        raise _arguments.refuse(f"calibration['{name}']", "a greatest magnitude or (low, high)", value) from None


def _value(name: str, value: object) -> _native.Borrowed | list[_native.Borrowed] | None:
    if isinstance(value, list) and all(hasattr(item, "shape") for item in value):
        return [borrow_input(name, item, None) for item in value]
    return None if value is None else borrow_input(name, value, None)
