"""Times the sweep's models on a GPU beside PyTorch. Their peers compile side by side, then each has the GPU in turn."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import propfan
from bench import gpu, report
from bench.engines import record_timings
from bench.suite import PROPFAN, Result, Timing
from bench.sweep.entries import label
from bench.sweep.pool import Task
from bench.sweep.timing import longest_layers
from bench.workers import Worker, progress

JOB = "bench.sweep.gpu_job:timing_job"
# Each model's process holds gigabytes on the host and on the GPU until its turn is over.
MOST_AT_ONCE = 24
HEADER = ("model", "shape", "peer, ms", "peer", f"{PROPFAN}, ms", "speed", "build, s", "longest layers")


@dataclasses.dataclass
class Row:
    result: Result
    shape: str
    compile_problem: str = ""
    profile: Sequence[propfan.LayerTime] = ()

    def _fastest(self, ours: bool) -> Timing | None:
        right = [one for one in self.result.timings if one.milliseconds and (one.contender == PROPFAN) == ours]
        return min(right, key=lambda one: one.milliseconds or 0, default=None)

    def is_timed(self) -> bool:
        return self._fastest(ours=True) is not None

    def problems(self) -> list[str]:
        compiling = [f"not compiled: {self.compile_problem}"] if self.compile_problem else []
        return compiling + [f"{one.contender}: {one.problem}" for one in self.result.timings if one.problem]

    def __str__(self) -> str:
        peer, ours = self._fastest(ours=False), self._fastest(ours=True)
        speed, seconds = report.speedup(self.result), self.result.build_seconds
        cells = (
            self.result.case,
            self.shape,
            f"{peer.milliseconds:.3f}" if peer else "failed",
            (peer.contender if peer else "none") + (" (not compiled)" if self.compile_problem else ""),
            f"{ours.milliseconds:.3f}" if ours else "failed",
            f"{speed:.2f}" if speed else "",
            f"{seconds:.1f}" if seconds else "",
            longest_layers(self.profile),
        )
        return f"| {' | '.join(cells)} |"

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.result.case,
            "shape": self.shape,
            "speedup": report.speedup(self.result),
            "timings": [dataclasses.asdict(one) for one in self.result.timings],
            "build_seconds": self.result.build_seconds,
            "compile_seconds": self.result.peer_compile_seconds,
            "compile_problem": self.compile_problem,
            "layers": [
                {"kind": one.layer.kind, "detail": one.layer.detail, "tactic": one.layer.tactic}
                | {"ms": one.milliseconds, "calls": one.calls, "bytes": one.bytes, "operations": one.operations}
                for one in self.profile
            ],
        }


class GpuTiming:
    """Starts to compile peers at once, so that the models can be exported meanwhile."""

    def __init__(self, tasks: Sequence[Task], threads: int, timeout: float, job: str = JOB) -> None:
        self._tasks, self._threads, self._timeout, self._job = tasks, threads, timeout, job
        gpu.share_cores_among_compilers(min(len(tasks), MOST_AT_ONCE))
        self._start(tasks[:MOST_AT_ONCE])

    def _start(self, tasks: Sequence[Task]) -> None:
        self._deadline = time.monotonic() + self._timeout
        self._group = [(task, Worker(self._job, task, self._threads, True)) for task in tasks]

    def _prepared(self, models: Collection[str]) -> list[tuple[Task, Worker, str]]:
        """Waits until the GPU is idle. A process that died or hung is replaced by one that does not compile."""
        for task, worker in self._group:
            if task.entry.name not in models:
                worker.stop()
        prepared = []
        for task, worker in self._group:
            if task.entry.name in models:
                is_ready = worker.wait_until_ready(self._deadline)
                runner = worker if is_ready else Worker(self._job, task, self._threads, False)
                prepared.append((task, runner, worker.problem))
        deadline = time.monotonic() + self._timeout
        for _, worker, _ in prepared:
            worker.wait_until_ready(deadline)
        self._group = [(task, worker) for task, worker, _ in prepared]
        return prepared

    def _time(self, task: Task, worker: Worker, compile_problem: str) -> Row:
        result = Result(task.entry.name, "sweep")
        figures = record_timings(worker, "its process", self._timeout, result)
        result.build_seconds, result.peer_compile_seconds = figures.get("build_seconds"), figures.get("compile_seconds")
        problem = compile_problem or figures.get("compile_problem", "")
        return Row(result, label(task.entry.shapes()[0]), problem, figures.get("profile", ()))

    def _rows(self, models: Collection[str], last_start: float) -> Iterator[Row]:
        waiting = [task for task in self._tasks[MOST_AT_ONCE:] if task.entry.name in models]
        while time.monotonic() < last_start:
            prepared = self._prepared(models)
            progress(f"{len(prepared)} models are prepared")
            yield from (self._time(*turn) for turn in prepared if time.monotonic() < last_start)
            if not waiting or time.monotonic() >= last_start:
                return
            self._start(waiting[:MOST_AT_ONCE])
            del waiting[:MOST_AT_ONCE]

    def run(self, models: Collection[str], path: Path, last_start: float) -> bool:
        """Times these models, whose exports are ready, and keeps `path` up to date. Says whether Propfan was right."""
        rows: list[Row] = []
        hardware = gpu.hardware(self._tasks[0].device)
        print(f"\n{report.table(HEADER, [])}", flush=True)
        try:
            for row in self._rows(models, last_start):
                rows.append(row)
                print(row, flush=True)
                summary = report.summary([one.result for one in rows])
                content = {"hardware": hardware, "summary": summary, "models": [one.as_json() for one in rows]}
                path.write_text(json.dumps(content, indent=1) + "\n")
        finally:
            for _, worker in self._group:
                worker.stop()
            self._summarise(rows, hardware, path)
        return all(row.is_timed() for row in rows)

    def _summarise(self, rows: Sequence[Row], hardware: str, path: Path) -> None:
        lines = [f"-  {row.result.case}, {problem}" for row in rows for problem in row.problems()]
        timed = {row.result.case for row in rows}
        if others := [task.entry.name for task in self._tasks if task.entry.name not in timed]:
            lines.append(f"Not timed, since they were not right or time ran out: {', '.join(others)}")
        if totals := report.summary([row.result for row in rows]):
            lines.append(
                f"Geometric mean of {totals['cases_compared']} of {len(self._tasks)} on {hardware}: "
                f"{totals['geometric_mean']:.2f}; the worst is {totals['worst_case']} with {totals['worst']:.2f}"
            )
        if rows:
            lines.append(f"{path} has every contender and every layer.")
        print("", *lines, sep="\n", flush=True)
