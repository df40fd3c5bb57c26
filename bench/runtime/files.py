"""Jobs that measure the cache, and move engine files between devices. Each pair has a maker, then a fresh process."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import propfan
from bench.inputs import relative_error
from bench.runtime.common import Row, Setup

CACHED_DIMS = {"bert": {"batch": 8, "sequence": 64}, "resnet50": {"batch": 8}}
MOVED_DIMS = {"batch": 2, "sequence": 32}


def _cached_build(setup: Setup, name: str) -> propfan.Engine:
    return setup.build(name, dims=CACHED_DIMS[name], cache=True, cache_dir=setup.folder / "cache")


def fill_cache_job(setup: Setup, name: str) -> Iterator[Any]:
    _cached_build(setup, name)
    yield None


def cached_build_job(setup: Setup, name: str) -> Iterator[Any]:
    yield None
    start = time.perf_counter()
    _cached_build(setup, name).make_context()
    first = time.perf_counter()
    _cached_build(setup, name).make_context()
    result = f"{first - start:.2f} s with opening the device, {time.perf_counter() - first:.2f} s once it is open"
    yield Row(f"{name}: a cached build", result, "under 1.5 s", first - start < 1.5)


def misses_job(setup: Setup) -> Iterator[Any]:
    import onnx

    messages: list[str] = []
    propfan.set_logger(lambda _, message: messages.append(message), "info")
    path, data = setup.folder / "misses.onnx", setup.folder / "misses.data"

    def save(weights: np.ndarray, external: bool) -> None:
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]> g (float[N, 64] x) => (y) {y = MatMul(x, w)}'
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        data.unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=external, location=data.name)

    def is_hit(**options: Any) -> bool:
        messages.clear()
        propfan.build(path, device="none", cache_dir=setup.folder / "misses", **options)
        return "the cache has this engine" in messages

    yield None
    weights = np.ones((64, 64), np.float32)
    right = []
    for external in (False, True):
        for number in (2, 3):
            weights[5, 7] = number
            save(weights, external)
            right += [not is_hit(), is_hit()]
    right += [not is_hit(precision="fp16"), not is_hit(max_batch_size=4), not is_hit(workspace_bytes=0), is_hit()]
    result = f"{sum(right)} of {len(right)} hit or miss as they should"
    yield Row("builds after a change of one weight, external data or an option", result, "all", all(right))


def save_engines_job(setup: Setup) -> Iterator[Any]:
    engine = setup.build("minilm", dims=MOVED_DIMS)
    engine.save(setup.folder / "device.engine")
    on_cpu = setup.build("minilm", dims=MOVED_DIMS, device="cpu", precision="fp32", threads=2)
    on_cpu.save(setup.folder / "cpu.engine")
    np.save(setup.folder / "expected.npy", *on_cpu.run(setup.inputs("minilm", 2, 32)).values())
    yield None


def _loaded(setup: Setup, subject: str, file: str, on_gpu: bool, **options: Any) -> Row:
    start = time.perf_counter()
    engine = propfan.load(setup.folder / file, **options)
    (output,) = engine.run(setup.inputs("minilm", 2, 32)).values()
    seconds = time.perf_counter() - start
    error = relative_error(output, np.load(setup.folder / "expected.npy"))
    met = error < setup.error_bound and engine.device.startswith("cuda") == on_gpu
    return Row(f"minilm: {subject}", f"ran on {engine.device} after {seconds:.2f} s, error {error:.1e}", "runs", met)


def hidden_gpu_job(setup: Setup) -> Iterator[Any]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    yield None
    yield _loaded(setup, f"built on {setup.device}, no GPU visible", "device.engine", False, device="auto", cache=False)


def from_cpu_job(setup: Setup) -> Iterator[Any]:
    yield None
    yield _loaded(setup, "built on cpu", "cpu.engine", setup.on_gpu, device=setup.device, cache=False)


def read_only_job(setup: Setup) -> Iterator[Any]:
    for name in ("HOME", "XDG_CACHE_HOME", "PROPFAN_CACHE_DIR"):
        os.environ.pop(name, None)
    yield None
    # Unlike a folder's permissions, this holds for root too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    subject = "no home, no file writable, no tuning allowed"
    yield _loaded(setup, subject, "device.engine", setup.on_gpu, device=setup.device, tuning="fail")
