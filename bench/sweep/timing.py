"""Times the sweep's exports on the CPU beside ONNX Runtime, one at a time, and names the layers that take longest."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import propfan
from bench import cpu
from bench.suite import ONNX_RUNTIME, PROPFAN
from bench.sweep.entries import Sizes, label
from bench.sweep.pool import Task
from bench.workers import run_job

ROUNDS = 6


@dataclass(frozen=True)
class Comparison:
    milliseconds: float
    peer_milliseconds: float
    longest_layers: str

    def speedup(self) -> float:
        return self.peer_milliseconds / self.milliseconds

    def __str__(self) -> str:
        return f"{self.peer_milliseconds:.2f} | {self.milliseconds:.2f} | {self.speedup():.2f} | {self.longest_layers}"


def longest_layers(profile: Iterable[propfan.LayerTime]) -> str:
    """The three kinds of layer that take longest, with their shares of the time."""
    spent: defaultdict[str, float] = defaultdict(float)
    for one in profile:
        spent[f"{one.layer.kind} ({one.layer.tactic})"] += one.milliseconds
    total = sum(spent.values()) or 1
    longest = sorted(spent, key=spent.__getitem__, reverse=True)[:3]
    return ", ".join(f"{kind} {spent[kind] / total:.0%}" for kind in longest)


def timing_job(path: Path, sizes: Sizes, threads: int) -> Iterator[Comparison | None]:
    yield None
    engine = propfan.build(path, device="cpu", threads=threads, dims=cpu.named_sizes(path, sizes), cache=False)
    with np.load(path.with_name(f"inputs.{label(sizes)}.npz")) as stored:
        inputs = {port.name: stored[port.name] for port in engine.inputs}
    context, session = engine.make_context(), cpu.open_session(path, threads)
    times = cpu.medians({ONNX_RUNTIME: lambda: session.run(None, inputs), PROPFAN: lambda: context.run(inputs)}, ROUNDS)
    yield Comparison(times[PROPFAN], times[ONNX_RUNTIME], longest_layers(context.profile(inputs, runs=1)))


def time_all(tasks: Sequence[Task], threads: int, timeout: float) -> None:
    """Each task's folder holds its export and its inputs."""
    print(f"\n| model | {ONNX_RUNTIME}, ms | {PROPFAN}, ms | speed | longest layers |\n|{' --- |' * 5}")
    speedups = {}
    for task in tasks:
        job = "bench.sweep.timing:timing_job"
        results, problem = run_job(job, task.path, task.entry.shapes()[0], threads, timeout=timeout)
        print(f"| {task.entry.name} | {results[0] if results else f'| | | {problem}'} |", flush=True)
        if results:
            speedups[task.entry.name] = results[0].speedup()
    if speedups:
        mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.__getitem__)
        print(f"\nGeometric mean of {len(speedups)} on {cpu.hardware()}: {mean:.2f}", end="; ")
        print(f"the worst is {worst} with {speedups[worst]:.2f}")
