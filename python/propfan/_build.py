"""Makes engines from ONNX models and from engine files."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, get_args, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from propfan import _arguments, _native, _paddle
from propfan._calibration import Ranges, TensorRange, checked_ranges, measure
from propfan._engine import Engine
from propfan._error import Error
from propfan._tensors import borrow_output
from propfan._types import TYPE_NUMBERS, Buffer, Path, Shape

Cache: TypeAlias = bool | MutableMapping[str, bytes]
Allocator: TypeAlias = Callable[[int, str], object]
Progress: TypeAlias = Callable[[str, int, int], object]

# In the order of the library's enumeration.
Tuning = Literal["if_needed", "never", "fail"]

_ENGINE_MAGIC = b"\x89PROPFAN"


@runtime_checkable
class ModelProto(Protocol):
    """The part of `onnx.ModelProto` that is needed, so that onnx is no dependency."""

    def SerializeToString(self) -> bytes: ...


def build(
    model: Path | Buffer | ModelProto,
    *,
    device: str | None = None,
    precision: str = "model",
    node_precisions: Mapping[str, str] | None = None,
    calibration: Ranges | Path | bytes | None = None,
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    max_batch_size: int = 0,
    samples: Iterable[Mapping[str, Any]] = (),
    profiles: Sequence[Mapping[str, Any]] = (),
    values: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    io: Mapping[str, str | DTypeLike] | None = None,
    workspace_bytes: int | None = None,
    external_data_dir: Path = "",
    threads: int = 0,
    cache: Cache = True,
    cache_dir: Path = "",
    strict_shapes: bool = False,
    tuning: Tuning = "if_needed",
    allocator: Allocator | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Compiles an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`, or the file of a Paddle model.

    Ranges say what to tune for, not what is allowed. `shapes` beats `dims`, which beats `max_batch_size`, which beats
    `samples`.

    Args:
        precision: "model" (the types in the file), "fp32", "tf32", "fp16", "bf16", "int8" or "fp8".
        node_precisions: by a pattern for the names of nodes, where `*` is any text, a wider precision for them.
        calibration: the ranges of tensors by name, as `calibrate` gives them or as (low, high), or a table's
            path or bytes.
        shapes: by input name, one shape or (min, opt, max) shapes, in the model's axis order.
        dims: by the name of a dynamic dimension, one size or (min, opt, max).
        max_batch_size: tunes every dynamic first axis for this size, with a range from 1.
        samples: the inputs of typical runs, from any iterable. Their shapes are tuned for. With "fp16", "int8"
            or "fp8" and no `calibration`, they are also calibrated on.
        profiles: dicts with their own "shapes" and "dims". Each is tuned for on its own, and a run uses the nearest.
        values: for an input whose elements are sizes, their values or (min, opt, max) values.
        io: by the name of an input or output, another type, or a format such as "uint8,layout:nhwc,scale:1/255".
        workspace_bytes: the most temporary memory that one tactic may use.
        external_data_dir: where a model that is not given as a path has its external data.

    The other arguments are those of `load`.
    """
    options = _load_options(device, threads, cache, cache_dir, strict_shapes, tuning, progress, allocator) | {
        "precision": _arguments.text("precision", precision),
        "shapes": _each("shapes", shapes, _shape_range),
        "dims": _each("dims", dims, _dim_range),
        "node_precisions": _each("node_precisions", node_precisions, _arguments.text),
        "calibration": checked_ranges({} if calibration is None else calibration),
        "samples": [],
        "profiles": _profiles(profiles),
        "values": _each("values", values, _value_range),
        "io": _each("io", io, _format),
        "max_batch_size": _arguments.count("max_batch_size", max_batch_size),
        "workspace_bytes": None if workspace_bytes is None else _arguments.count("workspace_bytes", workspace_bytes),
        "external_data_dir": _arguments.path("external_data_dir", external_data_dir),
    }
    source = model_source(model)
    if precision in ("fp16", "int8", "fp8") and calibration is None:
        options["calibration"] = _calibrate(source, samples, "minmax", options)
    else:
        options["samples"] = [_shapes(sample) for sample in _samples(samples)]
    return Engine(_native.build(source, options), _load_again(options))


def calibrate(
    model: Path | Buffer | ModelProto,
    samples: Iterable[Mapping[str, Any]],
    *,
    method: str = "minmax",
    device: str | None = None,
    io: Mapping[str, str | DTypeLike] | None = None,
    external_data_dir: Path = "",
    threads: int = 0,
    progress: Progress | None = None,
) -> dict[str, TensorRange]:
    """Runs a model in FP32 on one sample at a time, and returns the ranges of its tensors for `build`.

    `method` is "minmax", "percentile" or "entropy". The other arguments are those of `build`.
    """
    unset: dict[str, Any] = {name: {} for name in ("shapes", "dims", "values", "node_precisions", "calibration")}
    options = _load_options(device, threads, True, "", False, "never", progress) | unset
    options |= {"precision": "fp32", "samples": [], "profiles": [], "max_batch_size": 0, "workspace_bytes": None}
    options["io"] = _each("io", io, _format)
    options["external_data_dir"] = _arguments.path("external_data_dir", external_data_dir)
    ranges = _calibrate(model_source(model), samples, method, options)
    if not options["samples"]:
        raise _arguments.refuse("samples", "at least one dict of inputs", samples)
    return ranges


def _calibrate(
    source: str | bytes, samples: Iterable[Mapping[str, Any]], method: str, options: dict[str, Any]
) -> dict[str, TensorRange]:
    """Adds the samples' shapes to `options` on the way, since an iterable may give them only once."""

    def noted() -> Iterator[Mapping[str, Any]]:
        for sample in _samples(samples):
            options["samples"].append(_shapes(sample))
            yield sample

    rest = noted()
    first = next(rest, None)
    return {} if first is None else measure(source, itertools.chain([first], rest), method, options)


def load(
    engine: Path | Buffer,
    *,
    device: str | None = None,
    threads: int = 0,
    cache: Cache = True,
    cache_dir: Path = "",
    strict_shapes: bool = False,
    tuning: Tuning = "if_needed",
    stored_kernels: bool = True,
    allocator: Allocator | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Loads an engine from a path or from bytes, for any device.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N", "reference" or "none". The default is $PROPFAN_DEVICE, else "auto".
        threads: on the CPU; 0 is as many as the process may use.
        cache: whether to use the cache of engines, tactics and kernels, or a dict or other mapping to keep it in.
        cache_dir: where that is. The default is $PROPFAN_CACHE_DIR, else $XDG_CACHE_HOME/propfan. Only a folder that
            is named here gets the weights of a model that is no file.
        strict_shapes: refuse shapes outside the ranges that the engine was built for.
        tuning: what to do if the engine holds no tuning for the device.
        stored_kernels: False leaves the file's tactics and compiled GPU code unread, and makes them again.
        allocator: called with (size, device) for device memory. It returns an array or a DLPack tensor of at least
            that many bytes with no work pending on it, which is held until the engine is done with it.
        progress: called with (stage, done, total) during long work. An exception from it stops the work.
    """
    options = _load_options(device, threads, cache, cache_dir, strict_shapes, tuning, progress, allocator)
    options["stored_kernels"] = bool(stored_kernels)
    return Engine(_native.load(_source("engine", engine, "a path or bytes"), options), _load_again(options))


load.__module__ = "propfan"  # for pickles


def _load_again(options: Mapping[str, Any]) -> Callable[..., Engine]:
    """`load` with these options, less the objects that belong to this process."""
    names = inspect.signature(load).parameters
    plain: dict[str, Any] = {
        name: value for name, value in options.items() if name in names and isinstance(value, str | int)
    }
    plain["cache"] = options["cache"] and options["custom_cache"] is None
    plain["tuning"] = get_args(Tuning)[options["tuning"]]
    return functools.partial(load, **plain)


def build_or_load(model: Path | Buffer | ModelProto, **options: Any) -> Engine:
    """Tells an engine from a model by content."""
    source = model_source(model)
    if not is_engine(source):
        return build(source, **options)
    if unusable := sorted(set(options) - set(inspect.signature(load).parameters)):
        raise Error("invalid_argument", f"the engine is already built, so {', '.join(unusable)} cannot apply")
    return load(source, **options)


def is_engine(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return source.startswith(_ENGINE_MAGIC)
    if not (os.path.isfile(source) and os.access(source, os.R_OK)):
        return False  # `build` says what is wrong
    with open(source, "rb") as file:
        return file.read(len(_ENGINE_MAGIC)) == _ENGINE_MAGIC


def _load_options(
    device: str | None,
    threads: int,
    cache: Cache,
    cache_dir: Path,
    strict: bool,
    tuning: str,
    progress: Progress | None,
    allocator: Allocator | None = None,
) -> dict[str, Any]:
    if tuning not in get_args(Tuning):
        raise _arguments.refuse("tuning", f"one of {get_args(Tuning)}", tuning)
    if progress is not None and not callable(progress):
        raise _arguments.refuse("progress", "a function of (stage, done, total)", progress)
    if allocator is not None and not callable(allocator):
        raise _arguments.refuse("allocator", "a function of (size, device)", allocator)
    return {
        "device": None if device is None else str(device),  # a torch.device prints as its name
        "threads": _arguments.count("threads", threads, 31),
        "cache": isinstance(cache, MutableMapping) or bool(cache),
        "custom_cache": cache if isinstance(cache, MutableMapping) else None,
        "cache_dir": _arguments.path("cache_dir", cache_dir),
        "strict_shapes": bool(strict),
        "tuning": get_args(Tuning).index(tuning),
        "stored_kernels": True,
        "progress": progress,
        "allocator": allocator and (lambda size, where: borrow_output("memory", allocator(size, where), 0)),
    }


def model_source(model: object) -> str | bytes:
    source = model.SerializeToString() if isinstance(model, ModelProto) else model
    source = _source("model", source, "a path, bytes or an onnx.ModelProto")
    is_paddle = isinstance(source, str) and source.endswith(_paddle.SUFFIXES) and not is_engine(source)
    return _paddle.from_paddle(source) if is_paddle else source


def _source(name: str, source: object, expected: str) -> str | bytes:
    if isinstance(source, str | os.PathLike):
        return _arguments.path(name, source)
    if isinstance(source, Buffer):
        return bytes(source)
    raise _arguments.refuse(name, expected, source)


def _each(name: str, values: Mapping[str, Any] | None, read: Callable[[str, Any], object]) -> dict[str, object]:
    items = () if values is None else _arguments.by_name(name, values).items()
    return {key: read(f"{name}['{key}']", value) for key, value in items}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _three_lists(name: str, value: Any, expected: str) -> Any:
    if _is_list(value) and not any(map(_is_list, value)):
        value = [value] * 3
    if not (_is_list(value) and len(value) == 3 and all(map(_is_list, value))):
        raise _arguments.refuse(name, expected, value)
    return value


def _shape_range(name: str, value: Any) -> list[Shape]:
    shapes = _three_lists(name, value, "a shape or (min, opt, max) shapes")
    return [tuple(_arguments.count(name, size) for size in shape) for shape in shapes]


def _value_range(name: str, value: Any) -> list[Shape]:
    lists = _three_lists(name, value, "a list of values or (min, opt, max) lists")
    # Reshape takes -1.
    return [tuple(-1 if item == -1 else _arguments.count(name, item) for item in items) for items in lists]


def _samples(samples: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    if not isinstance(samples, Iterable) or isinstance(samples, Mapping | str):
        raise _arguments.refuse("samples", "an iterable of dicts of inputs", samples)
    return (_arguments.by_name("a sample", sample) for sample in samples)


def _shapes(sample: Mapping[str, Any]) -> dict[str, Shape]:
    # A sequence or an empty optional has no shape.
    return {name: tuple(map(int, value.shape)) for name, value in sample.items() if hasattr(value, "shape")}


def _profiles(profiles: Sequence[Mapping[str, Any]]) -> list[dict[str, object]]:
    if not _is_list(profiles) or not all(isinstance(p, Mapping) and set(p) <= {"shapes", "dims"} for p in profiles):
        raise _arguments.refuse("profiles", 'a list of dicts with "shapes" and "dims"', profiles)
    readers = {"shapes": _shape_range, "dims": _dim_range}
    return [{key: _each(key, profile.get(key), read) for key, read in readers.items()} for profile in profiles]


def _dim_range(name: str, value: Any) -> list[int]:
    sizes = value if _is_list(value) else [value] * 3
    if len(sizes) != 3:
        raise _arguments.refuse(name, "a size or (min, opt, max)", value)
    return [_arguments.count(name, size) for size in sizes]


def _format(name: str, value: Any) -> str | int:
    if isinstance(value, str):
        return value
    try:
        return TYPE_NUMBERS[np.dtype(value)]
    except (TypeError, KeyError):
        raise _arguments.refuse(name, "a NumPy type, or a format such as 'uint8,layout:nhwc'", value) from None
