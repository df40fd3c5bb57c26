"""Measures what a wide range of shapes costs: one engine for all of it, against engines tuned for one size each."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import propfan
from bench.inputs import SIGNATURES, Arrays, Size, relative_error
from bench.runtime.common import Row, Setup
from bench.sweep.kernel_cache import KernelCache

GOAL = 1.15
ROUNDS = 5
RUNS = 20  # in each round
WARMUPS = 5  # likewise

AXES = ("batch", "sequence")
# Each range starts at 1 and has its greatest size as `opt`.
GREATEST = {"bert": (64, 384), "resnet50": (64,)}
# Most lie far from the sizes that such a range is tuned for.
SIZES = {
    "bert": (
        *((2, 24), (1, 128), (1, 150), (1, 200), (2, 128), (5, 77), (3, 170), (2, 300), (7, 99), (4, 200)),
        *((3, 300), (7, 160), (6, 220), (11, 130), (12, 128), (9, 210), (16, 160), (8, 384), (32, 128), (50, 300)),
    ),
    "resnet50": tuple((batch,) for batch in (1, 3, 4, 6, 8, 10, 12, 13, 16, 27, 37, 48)),
}
TINY_DIVISOR = 4


def _medians(contexts: Sequence[propfan.Context], inputs: Arrays) -> list[float]:
    """Milliseconds. The contexts take turns, so that a drifting clock slows them alike."""
    times: list[list[float]] = [[] for _ in contexts]
    for _ in range(ROUNDS):
        for context, own in zip(contexts, times, strict=True):
            own += context.time(inputs, RUNS, WARMUPS)
    return [statistics.median(own) for own in times]


def ranges_job(setup: Setup, name: str) -> Iterator[Any]:
    """Builds only in its turn, since other work on the device would disturb the tuning."""

    def scaled(size: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-length // TINY_DIVISOR) if setup.tiny else length for length in size)

    greatest = scaled(GREATEST[name])
    requests = {size: setup.inputs(name, *size) for size in map(scaled, SIZES[name])}
    floats = [port for port, values in next(iter(requests.values())).items() if values.dtype == np.float32]
    io = dict.fromkeys([*floats, SIGNATURES[setup.model(name)].output], "float16") if setup.on_gpu else {}
    yield None

    start = time.perf_counter()
    dims = {axis: (1, length, length) for axis, length in zip(AXES, greatest, strict=False)}
    ranged = setup.build(name, dims=dims, io=io)
    yield Row(f"{name}: a cold build for all sizes up to {Size(*greatest)}", f"{time.perf_counter() - start:.1f} s")

    context, cache = ranged.make_context(), KernelCache(setup.folder / f"{name}.one_size")
    ratios = {}
    for size, request in requests.items():
        tuned = setup.build(name, dims=dict(zip(AXES, size, strict=False)), io=io, cache=cache)
        contexts = context, tuned.make_context()
        inputs = {port.name: request[port.name].astype(port.dtype) for port in ranged.inputs}
        (actual,), (expected,) = (one.run(inputs).values() for one in contexts)
        if (error := relative_error(actual, expected.astype(np.float32))) > 2 * setup.error_bound:
            raise ValueError(f"the results of the two engines differ by {error:.1e} at {Size(*size)}")
        ours, best = _medians(contexts, inputs)
        ratio = ratios[Size(*size)] = ours / best
        subject = f"{name} {Size(*size)}: that engine's time over that of one for this size"
        yield Row(subject, f"{ratio:.2f} times ({ours:.3f} and {best:.3f} ms)", f"at most {GOAL}", ratio <= GOAL)
    worst = max(ratios, key=ratios.__getitem__)
    result = f"{ratios[worst]:.2f} times, at {worst}"
    yield Row(f"{name}: the worst of these {len(ratios)} sizes", result, f"at most {GOAL}", ratios[worst] <= GOAL)
