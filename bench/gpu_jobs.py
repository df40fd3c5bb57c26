"""The contenders on a GPU, all timed and checked by `_measure`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench import engines, models
from bench.suite import COMPILED, PROPFAN, Case, Settings, Timing
from bench.workers import describe

WARMUPS = 20
RUNS = 100
TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Run = Callable[[], torch.Tensor]


def _enter_device(settings: Settings) -> None:
    """Makes a stream other than the default one current, since only such a one can be captured."""
    torch.cuda.set_device(settings.gpu_index)
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.set_grad_enabled(False)


def _inputs(case: Case) -> dict[str, torch.Tensor]:
    tensors = {name: torch.from_numpy(values).cuda() for name, values in case.inputs().items()}
    return {name: x.to(TYPES[case.float_precision]) if x.is_floating_point() else x for name, x in tensors.items()}


def _expected(case: Case, settings: Settings) -> torch.Tensor:
    return torch.from_numpy(settings.workspace.load_expected(case.model, case.size)).cuda()


def time_runs(run: Callable[[], Any], count: int) -> tuple[float, Any]:
    """The median milliseconds between CUDA events around each run, and the last run's result."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    stream = torch.cuda.current_stream()
    torch.cuda.synchronize()
    for start, end in events:
        start.record(stream)
        output = run()
        end.record(stream)
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events), output


def _measure(contender: str, run: Run, expected: torch.Tensor, case: Case, settings: Settings) -> Timing:
    """The median time of a run, if the last run's result is right."""
    for _ in range(WARMUPS):
        output = run()
    output.fill_(float("nan"))
    milliseconds, output = time_runs(run, RUNS)
    error = torch.linalg.vector_norm(output.float() - expected) / torch.linalg.vector_norm(expected)
    half_error = settings.workspace.load_half_error(case.model, case.size)
    return Timing.judged(contender, milliseconds, error.item(), case.precision, half_error)


def _free_memory(expected: torch.Tensor) -> dict[str, int]:
    """What would be free on the device without the oracle's output and the memory that checking it took."""
    torch.cuda.empty_cache()
    return {"free_bytes": torch.cuda.mem_get_info()[0] + expected.nbytes}


def as_graph(run: Run) -> Run:
    for _ in range(3):
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        output = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay


def peers_job(case: Case, settings: Settings) -> Iterator[Any]:
    from torch._inductor import config as inductor

    _enter_device(settings)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.precision != "fp32"
    inductor.freezing = True
    model = models.create(case.model, settings.workspace.pretrained)
    models.move(model, "cuda", TYPES[case.float_precision])
    inputs = [models.channels_last(x) for x in _inputs(case).values()]
    compiled = torch.compile(model, dynamic=False)
    compile_problem = ""
    start = time.perf_counter()
    try:
        compiled(*inputs)
    except Exception as error:
        compile_problem = describe(error)
    torch.cuda.synchronize()
    compile_seconds = time.perf_counter() - start
    yield None

    expected = _expected(case, settings)
    contenders: dict[str, Callable[[], Run]] = {
        # First, because its memory is measured, and because a failed capture can spoil the process.
        COMPILED: lambda: as_graph(lambda: compiled(*inputs)),
        "eager": lambda: lambda: model(*inputs),
        "compiled": lambda: lambda: compiled(*inputs),
        "eager + graph": lambda: as_graph(lambda: model(*inputs)),
    }
    if compile_problem:
        del contenders[COMPILED], contenders["compiled"]
        yield Timing(COMPILED, problem=compile_problem)
    for name, prepare in contenders.items():
        try:
            run = prepare()
            timing = _measure(name, run, expected, case, settings)
        except Exception as error:
            timing = Timing(name, problem=describe(error))
        yield timing
        if name == COMPILED and not timing.problem:
            yield {"compile_seconds": compile_seconds} | _free_memory(expected)


def propfan_job(case: Case, settings: Settings) -> Iterator[Any]:
    """Times the engine that `build_job` saved. Its load is this process's first use of the GPU."""
    yield None
    context, seconds = engines.load(case, settings)
    yield {"load_seconds": seconds}
    _enter_device(settings)
    inputs = _inputs(case)
    expected = _expected(case, settings)
    output = torch.empty_like(expected, dtype=TYPES[case.float_precision])
    outputs = {case.output: output}
    stream = torch.cuda.current_stream().cuda_stream

    def run() -> torch.Tensor:
        context.enqueue(inputs, outputs, stream)
        return output

    timing = _measure(PROPFAN, run, expected, case, settings)
    shape = context.wait()[case.output]
    yield timing if shape == tuple(expected.shape) else Timing(PROPFAN, problem=f"wrong result: shape {shape}")
    yield _free_memory(expected)
