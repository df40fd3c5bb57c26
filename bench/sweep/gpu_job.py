"""What a worker does to time one model on a GPU: compile its peer, and in its turn build, check and time them all."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

import propfan
from bench import gpu_jobs, models
from bench.gpu_jobs import Outputs, Peers
from bench.inputs import Arrays
from bench.suite import COMPILED, COMPILED_PLAIN, EAGER, EAGER_GRAPH, PROPFAN, Timing
from bench.sweep import networks
from bench.sweep.pool import Task, log_to
from bench.sweep.references import References, converted
from bench.sweep.verdicts import RIGHT, judge
from bench.workers import describe

PRECISION = "fp16"


class _Oracle:
    """Judges outputs at the entry's first shape, as the sweep does."""

    def __init__(self, network: networks.Network, task: Task) -> None:
        self._references = References(network, task.entry, task.device, task.path, task.entry.shapes()[:1])
        (self.inputs,) = self._references.inputs.values()
        self._in_half: Arrays | None = None

    def _named(self, outputs: Outputs) -> Arrays:
        arrays = [output.float().cpu().numpy() for output in outputs]
        return self._references.collect(lambda _: dict(zip(self._references.output_names, arrays, strict=True)))

    def allow_noise_of(self, outputs: Outputs) -> None:
        """Takes those of eager PyTorch in FP16."""
        self._in_half = self._named(outputs)

    def judge(self, contender: str, milliseconds: float, outputs: Outputs) -> Timing:
        expected = self._references.expected_in(PRECISION)
        outcome = judge(PRECISION, self._named(outputs), expected, lambda: self._in_half)
        if outcome.verdict == RIGHT:
            return Timing(contender, milliseconds, outcome.error)
        return Timing(contender, problem=f"{outcome}: {outcome.note}")


def _peers(network: networks.Network, oracle: _Oracle, device: str, channels_last: bool) -> Peers:
    """Raises unless the model runs eagerly in this layout."""
    model = converted(network, device, torch.float16)
    inputs = [torch.from_numpy(values).to(device) for values in oracle.inputs.values()]
    inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    if channels_last:
        models.make_channels_last(model)
        # A video that is filtered frame by frame has no channels in its second axis.
        ranks = {parameter.ndim for parameter in model.parameters()}
        inputs = [models.channels_last(x) if x.ndim in ranks else x for x in inputs]
    peers = Peers(model, inputs)
    oracle.allow_noise_of(peers.run_eagerly())
    return peers


def _build(task: Task, inputs: Arrays, threads: int) -> tuple[propfan.Engine, float]:
    """A tuned engine with float16 inputs and outputs, and the seconds that it took with no cache."""
    graph = onnx.load(task.path, load_external_data=False).graph
    used = [port for port in graph.input if port.name in inputs]  # an exporter drops an input that nothing reads
    floats = [port.name for port in (*used, *graph.output) if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    start = time.perf_counter()
    engine = propfan.build(
        task.path,
        device=task.device,
        precision=PRECISION,
        shapes={port.name: inputs[port.name].shape for port in used},
        io=dict.fromkeys(floats, "float16"),
        threads=threads,
        cache=False,
    )
    return engine, time.perf_counter() - start


def _time_engine(context: propfan.Context, arrays: Arrays, oracle: _Oracle, device: str) -> Timing:
    # Unlike `enqueue`, this widens what overflows and goes on. It also gives the sizes that depend on data.
    first = context.run(arrays)
    inputs = {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}
    buffers = {name: torch.from_numpy(np.empty_like(values)).to(device) for name, values in first.items()}
    outputs, stream = tuple(buffers.values()), gpu_jobs.current_stream()

    def run() -> Outputs:
        context.enqueue(inputs, buffers, stream)
        return outputs

    def judge_results(contender: str, milliseconds: float, _: Outputs) -> Timing:
        shapes = context.wait()
        results = [x.flatten()[: math.prod(shapes[name])].reshape(shapes[name]) for name, x in buffers.items()]
        return oracle.judge(contender, milliseconds, results)

    return gpu_jobs.measure(PROPFAN, run, judge_results)


def _propfan(task: Task, oracle: _Oracle, threads: int) -> Iterator[Any]:
    try:
        engine, seconds = _build(task, oracle.inputs, threads)
        yield {"build_seconds": seconds}
        context = engine.make_context()
        arrays = {port.name: oracle.inputs[port.name].astype(port.dtype) for port in engine.inputs}
        yield _time_engine(context, arrays, oracle, task.device)
    except Exception as error:
        yield Timing(PROPFAN, problem=describe(error))
        return
    try:
        yield {"profile": context.profile(arrays)}
    except propfan.Error as error:
        yield Timing("profile", problem=describe(error))


def compare(task: Task, threads: int, compiles: bool) -> Iterator[Any]:
    """Yields Timings, and dicts of other figures. It needs the export only after it has prepared."""
    torch.set_num_threads(1)
    gpu_jobs.enter_device(task.device)
    network = networks.create(task.entry)
    oracle = _Oracle(network, task)
    gpu_jobs.configure_pytorch(PRECISION)
    peers, problems = None, []
    # Some models take views that only the usual layout allows.
    for layout, channels_last in (("PyTorch, channels-last", True), ("PyTorch", False)):
        try:
            peers = _peers(network, oracle, task.device, channels_last)
            break
        except Exception as error:
            problems.append(Timing(layout, problem=describe(error)))
    if peers and compiles:
        peers.compile()
    yield None

    yield from problems
    if peers:
        yield {"compile_seconds": peers.compile_seconds, "compile_problem": peers.compile_problem}
    yield from _propfan(task, oracle, threads)
    # A failed capture can spoil the process, so the graphs come last, and the one that fails most often at the end.
    if peers:
        yield from peers.timings((EAGER, COMPILED_PLAIN, COMPILED, EAGER_GRAPH), oracle.judge)


def timing_job(task: Task, threads: int, compiles: bool) -> Iterator[Any]:
    log_to(task.folder / "timing.txt")
    return compare(task, threads, compiles)
