"""Propfan's cold build and load for a case, timed alike on every device."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

import propfan
from bench.suite import EIGHT_BITS, PROPFAN, QDQ, Case, Result, Settings, Timing
from bench.workers import Worker


def build_job(case: Case, settings: Settings) -> Iterator[Any]:
    """Builds with no cache, in a process that has not used the device yet, and yields the seconds and tactics."""
    io_types = {}
    if settings.device != "cpu":
        # The timing process holds PyTorch's CUDA libraries, and an engine's tuning is for one version of them.
        import torch  # noqa: F401

        if half := {"fp16": "float16", "bf16": "bfloat16"}.get(case.float_precision):
            floats = [name for name, values in case.inputs().items() if values.dtype == np.float32]
            io_types = dict.fromkeys([*floats, case.output], half)
    samples = []
    if case.precision in EIGHT_BITS:
        samples = [{name: x.astype(io_types.get(name, x.dtype)) for name, x in case.inputs().items()}]
    yield None
    start = time.perf_counter()
    engine = propfan.build(
        settings.onnx_path(case),
        device=settings.device,
        precision="model" if case.precision == QDQ else case.precision,
        dims=case.dims(),
        io=io_types,
        samples=samples,
        threads=settings.threads,
        cache=False,
    )
    seconds = time.perf_counter() - start
    engine.save(settings.engine_path(case))
    yield seconds, dict(Counter(f"{layer.kind}: {layer.tactic}" for layer in engine.layers))


def record_build(builder: Worker, case: Case, settings: Settings, result: Result) -> bool:
    """Lets a `build_job` run, and says whether it left an engine."""
    built = builder.results(settings.timeout)
    if not built:
        result.timings.append(Timing(PROPFAN, problem=f"build: {builder.problem}"))
        return False
    result.build_seconds, result.tactics = built[0]
    result.engine_bytes = settings.engine_path(case).stat().st_size
    # The exporter puts weights of more than 2 GB beside the file.
    model = settings.onnx_path(case)
    result.onnx_bytes = sum(path.stat().st_size for path in (model, *model.parent.glob(f"*{model.name}.data")))
    return True


def load(case: Case, settings: Settings) -> tuple[propfan.Context, float]:
    """A context on the saved engine, and the seconds that it took to get one."""
    start = time.perf_counter()
    engine = propfan.load(settings.engine_path(case), device=settings.device, threads=settings.threads, cache=False)
    return engine.make_context(), time.perf_counter() - start


def record_timings(worker: Worker, contender: str, timeout: float, result: Result) -> dict[str, Any]:
    """Lets a job run that yields Timings and dicts of other figures, which it returns. `contender` owns a failure."""
    figures: dict[str, Any] = {}
    for item in worker.results(timeout):
        if isinstance(item, Timing):
            result.timings.append(item)
        else:
            figures |= item
    if worker.problem:
        result.timings.append(Timing(contender, problem=worker.problem))
    return figures
