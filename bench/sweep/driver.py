"""Chooses the models of a run, starts its workers, and reports."""

from __future__ import annotations

import math
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

import propfan
from bench.sweep.entries import Entry
from bench.sweep.gpu_timing import GpuTiming
from bench.sweep.pool import Context, Task, examine_all
from bench.sweep.results import Journal, summary
from bench.sweep.timing import time_all
from bench.sweep.variants import Variant
from bench.sweep.verdicts import NOT_EXPORTED, PRECISIONS, RIGHT
from bench.workers import progress

JOB = "bench.sweep.job:examine"

WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_FLAX": "0",  # diffusers would import JAX, where there is one
    "ORT_DISABLE_TELEMETRY": "1",
    # Freed tensors stay in the heap: mapping fresh pages for each takes as long as much of the arithmetic.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class Settings:
    work: Path
    device: str
    precisions: Sequence[str] = PRECISIONS
    jobs: int = 1
    timeout: float = 300
    budget: float = math.inf
    redo: bool = False
    fresh: bool = False
    variant: Variant = field(default_factory=Variant)
    timing_threads: int | None = None  # with it, the exports stay


def select(entries: Sequence[Entry], patterns: Sequence[str], draw: int | None, seed: int) -> list[Entry]:
    """The entries whose name or library matches a pattern, or `draw` of them."""

    def matches(entry: Entry, pattern: str) -> bool:
        return fnmatch(entry.name, pattern) or entry.library == pattern

    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            raise ValueError(f"no model matches '{pattern}'; --list names them")
    chosen = [entry for entry in entries if any(matches(entry, pattern) for pattern in patterns)]
    return chosen if draw is None else random.Random(seed).sample(chosen, min(draw, len(chosen)))


def _probe(device: str) -> None:
    """Exits with a message unless this process can use the GPU."""
    name = "cuda:0" if device == "cuda" else device
    problem = next((info.problem for info in propfan.devices() if info.device == name), "there is no such device")
    sys.exit(f"{device}: {problem}" if problem else 0)


def _can_use(context: Context, device: str) -> bool:
    process = context.Process(target=_probe, args=(device,), daemon=True)
    process.start()
    process.join()
    return process.exitcode == 0


def worker_context(device: str) -> Context:
    """Workers are forked from a server that has imported the libraries, which takes longer than most models do."""
    os.environ.update(WORKER_ENVIRONMENT)
    forked = multiprocessing.get_context("forkserver")
    forked.set_forkserver_preload(["bench.sweep.preload"])
    if not device.startswith("cuda") or _can_use(forked, device):
        return forked
    spawned = multiprocessing.get_context("spawn")
    if not _can_use(spawned, device):
        sys.exit(f"the workers cannot use {device}")
    progress("an import has started CUDA, so workers cannot be forked, and each imports the libraries itself")
    return spawned


def _task(entry: Entry, settings: Settings) -> Task:
    return Task(entry, tuple(settings.precisions), settings.device, settings.work, settings.variant)


def run(entries: Sequence[Entry], settings: Settings, job: str = JOB, context: Context | None = None) -> bool:
    """Examines what has no result yet, and says whether all of `entries` are free of wrong results and crashes."""
    start = time.monotonic()
    settings.work.mkdir(parents=True, exist_ok=True)
    journal = Journal(settings.work / "results.jsonl")
    tasks = []
    for entry in sorted(entries, key=Entry.effort, reverse=True):
        task = _task(entry, settings)
        if settings.fresh or (settings.timing_threads and not task.path.exists()):
            tasks.append(task)
        elif pending := journal.pending(entry.name, settings.precisions, settings.redo):
            tasks.append(replace(task, precisions=pending))
    folders = {task.entry.name: task.folder for task in tasks}
    print(f"Relative L2 errors on {settings.device}: {len(tasks)} of {len(entries)} models to do\n", flush=True)
    gpu_timing = None
    if settings.timing_threads and settings.device.startswith("cuda"):
        os.environ.update(WORKER_ENVIRONMENT)
        drawn = [_task(entry, settings) for entry in entries]
        gpu_timing = GpuTiming(drawn, settings.timing_threads, settings.timeout)
    try:
        if tasks:
            context = context or worker_context(settings.device)
            for result in examine_all(context, job, tasks, settings.jobs, settings.timeout, start + settings.budget):
                journal.add(result)
                print(result, flush=True)
                folder = folders.pop(result.model)
                if journal.results[result.model].verdicts() == {RIGHT} and not settings.timing_threads:
                    shutil.rmtree(folder)
    finally:
        known = [journal.results[entry.name] for entry in entries if entry.name in journal.results]
        results = [result.only(settings.precisions) for result in known]
        if others := [result for result in results if result.verdicts() - {RIGHT}]:
            print(f"\nNot right, with their files in {settings.work / 'models'}:", *others, sep="\n")
        print(f"\n{summary(results, settings.precisions)}")
        unfinished = f"; {len(folders)} models are left for the next" if folders else ""
        print(f"This run took {time.monotonic() - start:.0f} s{unfinished}", flush=True)
    right = {result.model for result in results if result.verdicts() == {RIGHT}}
    if gpu_timing:
        if not gpu_timing.run(right, settings.work / "timings.json", start + settings.budget):
            return False
    elif settings.timing_threads:
        timed = [_task(entry, settings) for entry in entries if entry.name in right]
        time_all(timed, settings.timing_threads, settings.timeout)
    # A sweep in which PyTorch failed every time has checked nothing.
    is_void = bool(results) and all(result.verdicts() == {NOT_EXPORTED} for result in results)
    return not is_void and not any(result.is_fault() for result in results)
