"""The contenders on a GPU, all timed and checked by `measure`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from bench import engines, models
from bench.suite import COMPILED, COMPILED_PLAIN, EAGER, EAGER_GRAPH, PROPFAN, Case, Settings, Timing
from bench.workers import describe

WARMUPS = 20
RUNS = 100
TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Outputs = Sequence[torch.Tensor]
Run = Callable[[], Outputs]
# Gives a contender its milliseconds, if these outputs are right.
Judge = Callable[[str, float, Outputs], Timing]


def enter_device(device: str) -> None:
    """Makes a stream other than the default one current, since only such a one can be captured."""
    torch.cuda.set_device(torch.device(device).index or 0)
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.set_grad_enabled(False)


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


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


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def measure(contender: str, run: Run, judge: Judge, constants: Collection[int] = ()) -> Timing:
    """The median time of a run, if the last run's result is right. No run writes to the addresses in `constants`."""
    for _ in range(WARMUPS):
        outputs = run()
    for output in outputs:
        if _address(output) not in constants:
            output.fill_(float("nan"))
    return judge(contender, *time_runs(run, RUNS))


def _judge(expected: torch.Tensor, case: Case, settings: Settings) -> Judge:
    half_error = settings.workspace.load_half_error(case.model, case.size)

    def judge(contender: str, milliseconds: float, outputs: Outputs) -> Timing:
        error = torch.linalg.vector_norm(outputs[0].float() - expected) / torch.linalg.vector_norm(expected)
        return Timing.judged(contender, milliseconds, error.item(), case.precision, half_error)

    return judge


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

    def replay() -> Outputs:
        graph.replay()
        return output

    return replay


def configure_pytorch(precision: str) -> None:
    """Must precede a peer's first run, since PyTorch keeps the cuDNN algorithm that it first finds for a layer."""
    from torch._inductor import config as inductor

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    inductor.freezing = True


class Peers:
    """PyTorch's ways to run a model: eager and compiled, each plain and in a CUDA graph."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        self._model, self._inputs = model, inputs
        self._compiled: Callable[..., Any] | None = None
        self.compile_problem = ""
        self.compile_seconds: float | None = None

    def _call(self, function: Callable[..., Any]) -> Outputs:
        result = function(*self._inputs)
        return result if isinstance(result, tuple) else (result,)

    def run_eagerly(self) -> Outputs:
        return self._call(self._model)

    def compile(self) -> None:
        """If this fails, `compile_problem` says why, and the eager peers remain."""
        start = time.perf_counter()
        try:
            compiled = torch.compile(self._model, dynamic=False)
            # A model that fills a cache in its first run is compiled again for its second.
            for _ in range(2):
                self._call(compiled)
            torch.cuda.synchronize()
            self._compiled, self.compile_seconds = compiled, time.perf_counter() - start
        except Exception as error:
            self.compile_problem = describe(error)
        torch.cuda.empty_cache()

    def _constants(self, function: Callable[..., Any]) -> set[int]:
        """The addresses of the outputs that are views of weights or of inputs."""
        first, second = self._call(function), self._call(function)
        return set(map(_address, first)) & set(map(_address, second))

    def timings(self, contenders: Sequence[str], judge: Judge) -> Iterator[Timing]:
        """Of those that exist. A failed capture can spoil the process for all that follow it."""
        for name in contenders:
            function = self._compiled if name in (COMPILED, COMPILED_PLAIN) else self._model
            if function is None:
                continue
            try:
                constants = self._constants(function)
                run: Run = partial(self._call, function)
                run = as_graph(run) if name in (COMPILED, EAGER_GRAPH) else run
                timing = measure(name, run, judge, constants)
            except Exception as error:
                timing = Timing(name, problem=describe(error))
            yield timing


def peers_job(case: Case, settings: Settings) -> Iterator[Any]:
    enter_device(settings.device)
    configure_pytorch(case.precision)
    model = models.create(case.model, settings.workspace.pretrained)
    models.move(model, "cuda", TYPES[case.float_precision])
    peers = Peers(model, [models.channels_last(x) for x in _inputs(case).values()])
    peers.compile()
    yield None

    expected = _expected(case, settings)
    if peers.compile_problem:
        yield Timing(COMPILED, problem=peers.compile_problem)
    # The first has its memory measured, and no failed capture before it.
    for timing in peers.timings((COMPILED, EAGER, COMPILED_PLAIN, EAGER_GRAPH), _judge(expected, case, settings)):
        yield timing
        if timing.contender == COMPILED and not timing.problem:
            yield {"compile_seconds": peers.compile_seconds} | _free_memory(expected)


def propfan_job(case: Case, settings: Settings) -> Iterator[Any]:
    """Times the engine that `build_job` saved. Its load is this process's first use of the GPU."""
    yield None
    context, seconds = engines.load(case, settings)
    yield {"load_seconds": seconds}
    enter_device(settings.device)
    inputs = _inputs(case)
    expected = _expected(case, settings)
    output = torch.empty_like(expected, dtype=TYPES[case.float_precision])
    outputs = {case.output: output}
    stream = current_stream()

    def run() -> Outputs:
        context.enqueue(inputs, outputs, stream)
        return (output,)

    timing = measure(PROPFAN, run, _judge(expected, case, settings))
    shape = context.wait()[case.output]
    yield timing if shape == tuple(expected.shape) else Timing(PROPFAN, problem=f"wrong result: shape {shape}")
    yield _free_memory(expected)
