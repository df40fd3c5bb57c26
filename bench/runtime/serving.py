"""Jobs that measure an engine in service: unseen shapes, many threads, and the cost of a call."""

from __future__ import annotations

import itertools
import random
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import propfan
from bench.runtime.common import MIB, Row, Setup, resident_bytes, seconds_of

THREADS = 8
SHAPES = 5000


def _run(context: propfan.Context, inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    context.enqueue(inputs, outputs)
    context.wait()


def _unseen(setup: Setup, name: str, engine: propfan.Engine, sizes: dict[str, list[Any]], goal: float) -> Iterator[Any]:
    """`sizes` has the tuned size under "tuned", and unseen ones under other keys."""
    context = engine.make_context()

    def extra_milliseconds(size: tuple[int, ...]) -> float:
        arrays = setup.inputs(name, *size)
        tensors = setup.place(arrays), setup.buffers(engine, arrays)
        times = [seconds_of(_run, context, *tensors) for _ in range(5)]
        return (times[0] - min(times)) * 1000

    extra_milliseconds(sizes.pop("tuned")[0])
    yield None
    for where, unseen in sizes.items():
        extras = [extra_milliseconds(size) for size in unseen]
        result = f"median {statistics.median(extras):.1f} ms, worst {max(extras):.1f} ms of {len(extras)} shapes"
        yield Row(f"{name}: extra time of a first run {where}", result, f"under {goal} ms", max(extras) < goal)


def bert_shapes_job(setup: Setup) -> Iterator[Any]:
    engine = setup.build("bert", dims={"batch": (1, 8, 16), "sequence": (8, 64, 96)})
    sizes = {
        "tuned": [(8, 64)],
        "inside the profile": [(7, 50), (1, 8), (3, 17), (16, 96), (1, 77), (12, 33)],
        "outside the profile": [(17, 64), (8, 127), (1, 1), (40, 101)],
    }
    yield from _unseen(setup, "bert", engine, sizes, 20)


def resnet_job(setup: Setup) -> Iterator[Any]:
    messages: list[str] = []
    engine = setup.build("resnet50", dims={"batch": (1, 8, 16)})
    sizes = {"tuned": [(8,)], "inside the profile": [(7,), (1,), (3,), (16,)], "outside the profile": [(17,), (40,)]}
    yield from _unseen(setup, "resnet50", engine, sizes, 300)

    propfan.set_logger(lambda _, message: messages.append(message), "debug")
    scratch = engine.scratch_bytes({name: values.shape for name, values in setup.inputs("resnet50", 9).items()})
    propfan.set_logger(None)
    peak = max(map(int, re.findall(r"peak of (\d+) bytes", "\n".join(messages))))
    result = f"{scratch / peak:.2f} times ({scratch / MIB:.1f} MiB for {peak / MIB:.1f} MiB)"
    yield Row("resnet50: scratch over the peak of live tensors, batch 9", result, "at most 1.3", scratch <= 1.3 * peak)


def many_shapes_job(setup: Setup) -> Iterator[Any]:
    engine = setup.build("minilm", dims={"batch": (1, 8, 50), "sequence": (1, 64, 100)})
    context = engine.make_context()
    sizes = list(itertools.product(range(1, 51), range(1, 101)))
    random.Random(0).shuffle(sizes)
    largest = setup.inputs("minilm", 50, 100)
    flat, outputs = setup.place({name: x.ravel() for name, x in largest.items()}), setup.buffers(engine, largest)
    _run(context, setup.place(largest), outputs)
    yield None
    used = []
    start = time.perf_counter()
    for count, (batch, length) in enumerate(sizes, 1):
        _run(context, {name: x[: batch * length].reshape(batch, length) for name, x in flat.items()}, outputs)
        if count % (SHAPES // 2) == 0:
            used.append(np.array([setup.memory_in_use(), resident_bytes()]) / MIB)
    each = (time.perf_counter() - start) * 1000 / SHAPES
    device, host = (used[1] - used[0]).tolist()
    result = f"{device:+.1f} MiB on the device, {host:+.1f} MiB on the host; {each:.2f} ms a run"
    yield Row(f"minilm: memory from shape {SHAPES // 2} to {SHAPES}", result, "under 8 MiB", max(device, host) < 8)


def threads_job(setup: Setup) -> Iterator[Any]:
    engine = setup.build("minilm", dims={"batch": (1, 1, 4), "sequence": (8, 32, 64)}, threads=1)
    requests = [setup.inputs("minilm", 1 + number % 4, 8 + 2 * number) for number in range(24)]
    first = engine.make_context()
    expected = [first.run(request) for request in requests]
    usual = setup.inputs("minilm", 1, 32)
    setup.memory_in_use()
    yield None

    def mismatches(context: propfan.Context) -> int:
        order = random.Random(id(context)).sample(range(len(requests)), len(requests)) * 2
        results = ((context.run(requests[i]), expected[i]) for i in order)
        return sum(not np.array_equal(got[name], wanted[name]) for got, wanted in results for name in wanted)

    def runs_per_second(context: propfan.Context) -> float:
        for _ in range(3):
            context.run(usual)
        runs, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 0.5:
            context.run(usual)
            runs += 1
        return runs / seconds

    before = setup.memory_in_use()
    contexts = [engine.make_context() for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        alone, together = runs_per_second(first), sum(pool.map(runs_per_second, contexts))
        each = (setup.memory_in_use() - before) / THREADS
        result = f"{together / alone:.2f} times ({together:.0f} and {alone:.0f} runs a second)"
        yield Row(f"minilm 1x32: {THREADS} Python threads over one", result, "at least 2", together >= 2 * alone)
        result = f"{each / MIB:.1f} MiB, for {engine.weight_bytes / MIB:.1f} MiB of weights"
        yield Row("minilm: memory of each further context", result, "no weights", each < engine.weight_bytes / 2)
        wrong = sum(pool.map(mismatches, contexts))
    result = f"{wrong} of {THREADS * len(requests) * 2} differ in any bit"
    yield Row(f"minilm: {THREADS} threads with changing shapes, against one", result, "none", wrong == 0)


def enqueue_job(setup: Setup) -> Iterator[Any]:
    from propfan._tensors import borrow_input, borrow_output

    engine = setup.build("minilm", dims={"batch": 1, "sequence": 32})
    context = engine.make_context()
    arrays = setup.inputs("minilm", 1, 32)
    inputs, outputs = setup.place(arrays), setup.buffers(engine, arrays)
    # A C++ caller has its views already; the Python method makes them through DLPack in every call.
    views = (
        {name: borrow_input(name, tensor, None) for name, tensor in inputs.items()},
        {name: borrow_output(name, tensor, 0) for name, tensor in outputs.items()},
    )
    for _ in range(3):
        _run(context, inputs, outputs)
    yield None

    def microseconds(*call: Any) -> float:
        times = []
        for _ in range(300):
            times.append(seconds_of(*call))
            context.wait()
        return statistics.median(times) * 1e6

    before = setup.memory_in_use()
    library = microseconds(context._context.enqueue, *views, 0, ())
    whole = microseconds(context.enqueue, inputs, outputs)
    grown = setup.memory_in_use() - before
    result = f"{library:.1f} µs; {whole:.1f} µs with Python's DLPack exchange"
    # On the CPU the call does the work.
    yield Row("minilm: host time of a repeated enqueue", result, "under 20 µs", library < 20 if setup.on_gpu else None)
    yield Row(
        "minilm: device memory over 600 enqueues", f"{grown:+} bytes", "none", grown <= 0 if setup.on_gpu else None
    )
