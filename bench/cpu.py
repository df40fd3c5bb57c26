"""The CPU benchmark: Propfan and ONNX Runtime in alternating rounds, so that both meet the same noise."""

from __future__ import annotations

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import engines
from bench.inputs import relative_error
from bench.report import one_line
from bench.suite import PROPFAN, Case, Result, Settings, Timing
from bench.workers import Worker, progress

ROUNDS = 10
ROUND_SECONDS = 0.25
# Long enough for the other contender's threads to stop spinning.
PAUSE_SECONDS = 0.1


def hardware() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def _onnx_runtime(case: Case, settings: Settings) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    path = settings.workspace.onnx(case.model, settings.exporter)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = case.inputs()
    return lambda: session.run(None, inputs)[0]


def _round(run: Callable[[], Any]) -> list[float]:
    """Milliseconds. The first run, which wakes the threads and refills the caches, is not timed."""
    time.sleep(PAUSE_SECONDS)
    run()
    times: list[float] = []
    while len(times) < 2 or sum(times) < ROUND_SECONDS * 1000:
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1000)
    return times


def timing_job(case: Case, settings: Settings, with_propfan: bool) -> Iterator[Any]:
    yield None
    contenders = {}
    if settings.with_peers:
        contenders["ONNX Runtime"] = _onnx_runtime(case, settings)
    if with_propfan:
        context, seconds = engines.load(case, settings)
        yield {"load_seconds": seconds}
        inputs = case.inputs()
        contenders[PROPFAN] = lambda: context.run(inputs)[case.output]
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            times[name] += _round(run)
    expected = settings.workspace.load_expected(case.model, case.size)
    for name, run in contenders.items():
        yield Timing.judged(name, statistics.median(times[name]), relative_error(run(), expected), case.precision)


def run(cases: Sequence[Case], settings: Settings, results: list[Result]) -> None:
    """Appends to `results` as it goes, so that an interrupted run keeps what it measured."""
    settings.complete_workspace(cases)
    for case in cases:
        results.append(result := Result(str(case), case.group))
        built = settings.with_propfan and engines.record_build(
            Worker("bench.engines:build_job", case, settings), case, settings, result
        )
        timer = Worker("bench.cpu:timing_job", case, settings, built)
        figures = engines.record_timings(timer, PROPFAN if built else "ONNX Runtime", settings, result)
        result.load_seconds = figures.get("load_seconds")
        progress(one_line(result))
