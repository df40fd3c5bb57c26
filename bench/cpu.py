"""The CPU benchmark: Propfan, ONNX Runtime and OpenVINO in alternating rounds, so that all meet the same noise.

As a program, it compares Propfan with ONNX Runtime on any ONNX files, with random inputs.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.util
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench import engines
from bench.inputs import relative_error
from bench.report import one_line
from bench.suite import ONNX_RUNTIME, PROPFAN, Case, Result, Settings, Timing
from bench.workers import Worker, describe, progress, run_job

ROUND_SECONDS = 0.25
# Long enough for the other contender's threads to stop spinning.
PAUSE_SECONDS = 0.1


def hardware() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def open_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _onnx_runtime(case: Case, settings: Settings) -> Callable[[], Any]:
    session = open_session(settings.onnx_path(case), settings.threads)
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


def _quantise_statically(source: Any, target: Path, inputs: Mapping[str, Any]) -> None:
    """Unsigned activations and signed weights by channel: the form that ONNX Runtime runs fastest."""
    from onnxruntime import quantization

    samples = iter([inputs])
    reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
    quantization.quantize_static(
        source, target, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def quantise_job(case: Case, settings: Settings) -> Iterator[Any]:
    yield None
    source = settings.workspace.onnx(case.model, settings.exporter)
    _quantise_statically(source, settings.onnx_path(case), case.inputs())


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
        built = settings.with_propfan and engines.record_build(
            Worker("bench.engines:build_job", case, settings), case, settings, result
        )
        timer = Worker("bench.cpu:timing_job", case, settings, built)
        figures = engines.record_timings(timer, PROPFAN if built else ONNX_RUNTIME, settings.timeout, result)
        result.two_thread_speedup = figures.get("two_thread_speedup")
        if built:
            result.first_result_seconds, result.peak_bytes = _first_result(case, settings, PROPFAN)
        if settings.with_peers:
            result.peer_first_result_seconds, result.peer_peak_bytes = _first_result(case, settings, ONNX_RUNTIME)
        progress(one_line(result))


def _random_input(port: Any, dims: Mapping[str, int]) -> Any:
    """Integers are ones, which suit masks and token ids alike."""
    shape = [dims.get(size, 1) if not isinstance(size, int) else size for size in port.shape]
    is_real = np.dtype(port.dtype).kind == "f"
    return (np.random.default_rng(0).standard_normal(shape) if is_real else np.ones(shape)).astype(port.dtype)


def named_sizes(path: Path, sizes: Mapping[str, int]) -> dict[str, int]:
    """Those that the model's inputs name. Dynamo gives one name to axes that it finds to be equal."""
    import onnx

    ports = onnx.load(path, load_external_data=False).graph.input
    names = {axis.dim_param for port in ports for axis in port.type.tensor_type.shape.dim}
    return {name: size for name, size in sizes.items() if name in names}


def _compare_file(path: Path, options: argparse.Namespace, folder: Path) -> float:
    """Prints a line, and returns Propfan's speed-up."""
    import onnx
    from onnxruntime import quantization

    import propfan

    ports = propfan.build(path, device="none", cache=False).inputs
    dims = named_sizes(path, {name: int(size) for name, size in (item.split("=") for item in options.dims)})
    inputs = {port.name: _random_input(port, dims) for port in ports}
    if options.quantise:
        model, path = onnx.load(path), folder / path.name
        del model.graph.value_info[:]  # the quantiser transposes weights, and then rejects their old shapes
        if options.quantise == "static":
            _quantise_statically(model, path, inputs)
        else:
            # ONNX Runtime's ConvInteger has long taken unsigned weights only.
            has_conv = any(node.op_type == "Conv" for node in model.graph.node)
            weight_type = quantization.QuantType.QUInt8 if has_conv else quantization.QuantType.QInt8
            quantization.quantize_dynamic(model, path, weight_type=weight_type)
    session = open_session(path, options.threads)
    context = propfan.build(path, device="cpu", threads=options.threads, dims=dims).make_context()
    contenders = {
        ONNX_RUNTIME: lambda: session.run(None, inputs)[0],
        PROPFAN: lambda: next(iter(context.run(inputs).values())),
    }
    times = medians(contenders, options.rounds)
    speedup = times[ONNX_RUNTIME] / times[PROPFAN]
    difference = relative_error(contenders[PROPFAN](), contenders[ONNX_RUNTIME]())
    print(f"| {path.name} | {times[PROPFAN]:.3f} | {times[ONNX_RUNTIME]:.3f} | {speedup:.2f} | {difference:.1e} |")
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.cpu", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--dims", nargs="+", default=[], metavar="NAME=SIZE", help="the others are 1")
    parser.add_argument("--quantise", choices=("dynamic", "static"), help="first, with ONNX Runtime's quantiser")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    print(f"| file | {PROPFAN}, ms | {ONNX_RUNTIME}, ms | speed-up | difference |\n|{' --- |' * 5}")
    with tempfile.TemporaryDirectory() as folder:
        speedups = [_compare_file(path, options, Path(folder)) for path in options.files]
    print(f"\nGeometric mean on {hardware()}: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
