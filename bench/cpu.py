"""The CPU benchmark: Propfan, ONNX Runtime and OpenVINO in alternating rounds, so that all meet the same noise."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import engines
from bench.inputs import relative_error
from bench.report import one_line
from bench.suite import ONNX_RUNTIME, PROPFAN, QDQ, Case, Result, Settings, Timing
from bench.workers import Worker, describe, progress, run_job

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
    session = onnxruntime.InferenceSession(settings.onnx_path(case), options, ["CPUExecutionProvider"])
    inputs = case.inputs()
    return lambda: session.run(None, inputs)[0]


def _openvino(case: Case, settings: Settings) -> Callable[[], Any]:
    """With the case's own shapes, which suits it best, and in FP32: by default it takes BF16 where it can."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing it would report usage
    core = importlib.import_module("openvino").Core()
    inputs = case.inputs()
    model = core.read_model(settings.onnx_path(case))
    model.reshape({name: list(values.shape) for name, values in inputs.items()})
    options = {"INFERENCE_NUM_THREADS": settings.threads, "INFERENCE_PRECISION_HINT": "f32"}
    # Pinning would stay on the calling thread, which the other contenders share.
    request = core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False}).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


def _propfan(case: Case, settings: Settings) -> Callable[[], Any]:
    context, _ = engines.load(case, settings)
    inputs = case.inputs()
    return lambda: context.run(inputs)[case.output]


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


def medians(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name] += _round(run)
    return {name: statistics.median(values) for name, values in times.items()}


def quantise_job(case: Case, settings: Settings) -> Iterator[Any]:
    """Unsigned activations and signed weights by channel: the form that ONNX Runtime runs fastest."""
    from onnxruntime import quantization

    yield None
    samples = iter([case.inputs()])
    reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
    source = settings.workspace.onnx(case.model, settings.exporter)
    quantization.quantize_static(
        source, settings.onnx_path(case), reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def timing_job(case: Case, settings: Settings, with_propfan: bool) -> Iterator[Any]:
    yield None
    contenders = {}
    if settings.with_peers:
        contenders[ONNX_RUNTIME] = _onnx_runtime(case, settings)
        if importlib.util.find_spec("openvino"):
            try:
                contenders["OpenVINO"] = _openvino(case, settings)
            except RuntimeError as error:
                yield Timing("OpenVINO", problem=describe(error))
    if with_propfan:
        contenders[PROPFAN] = _propfan(case, settings)
    expected = settings.workspace.load_expected(case.model, case.size)
    for name, milliseconds in medians(contenders, settings.rounds).items():
        yield Timing.judged(name, milliseconds, relative_error(contenders[name](), expected), case.precision)
    if with_propfan and settings.threads > 1:
        contenders = {str(count): _propfan(case, dataclasses.replace(settings, threads=count)) for count in (1, 2)}
        times = medians(contenders, max(1, settings.rounds // 2))
        yield {"two_thread_speedup": times["1"] / times["2"]}


def first_result_job(case: Case, settings: Settings, contender: str) -> Iterator[Any]:
    """Yields the seconds from the file to a result, and the process's peak memory. Imports are not timed."""
    if contender == ONNX_RUNTIME:
        import onnxruntime  # noqa: F401
    yield None
    start = time.perf_counter()
    (_propfan if contender == PROPFAN else _onnx_runtime)(case, settings)()
    seconds = time.perf_counter() - start
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    yield seconds, int(kilobytes[0]) * 1024 if kilobytes else None


def _first_result(case: Case, settings: Settings, contender: str) -> tuple[Any, Any]:
    results, _ = run_job("bench.cpu:first_result_job", case, settings, contender, timeout=settings.timeout)
    return results[0] if results else (None, None)


def run(cases: Sequence[Case], settings: Settings, results: list[Result]) -> None:
    """Appends to `results` as it goes, so that an interrupted run keeps what it measured."""
    settings.complete_workspace(cases)
    for case in cases:
        results.append(result := Result(str(case), case.group))
        if case.precision == QDQ and not settings.onnx_path(case).exists():
            run_job("bench.cpu:quantise_job", case, settings, timeout=settings.timeout)
        built = settings.with_propfan and engines.record_build(
            Worker("bench.engines:build_job", case, settings), case, settings, result
        )
        timer = Worker("bench.cpu:timing_job", case, settings, built)
        figures = engines.record_timings(timer, PROPFAN if built else ONNX_RUNTIME, settings, result)
        result.two_thread_speedup = figures.get("two_thread_speedup")
        if built:
            result.first_result_seconds, result.peak_bytes = _first_result(case, settings, PROPFAN)
        if settings.with_peers:
            result.peer_first_result_seconds, result.peer_peak_bytes = _first_result(case, settings, ONNX_RUNTIME)
        progress(one_line(result))
