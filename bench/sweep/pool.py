"""Examines models side by side, each in a process of its own, since an illegal access spoils a CUDA process.

A job is a generator function of a `Task`, named as "module:function" so that the parent need not import PyTorch. It
yields a `Step` before each phase, and an `Outcome` for each of the task's precisions in turn. It may yield an
`ImportTime`.
"""

from __future__ import annotations

import faulthandler
import os
import pkgutil
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from pathlib import Path

from bench.sweep.entries import Entry
from bench.sweep.results import ImportTime, Result
from bench.sweep.variants import Variant
from bench.sweep.verdicts import CRASHED, NOT_EXPORTED, Outcome
from bench.workers import describe

Context = ForkServerContext | SpawnContext


@dataclass(frozen=True)
class Task:
    entry: Entry
    precisions: tuple[str, ...]
    device: str
    work: Path
    variant: Variant

    @property
    def folder(self) -> Path:
        """Holds the model's export, its inputs and its worker's log."""
        return self.work / "models" / self.entry.name

    @property
    def path(self) -> Path:
        return self.folder / "model.onnx"


@dataclass(frozen=True)
class Step:
    phase: str
    blame: str  # the verdict if the job raises, dies or hangs in this phase
    exporter: str = ""
    resized: bool | None = None  # whether a length or an image's size will change


def log_to(path: Path) -> None:
    """Sends all that this process prints there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)


def _serve(connection: Connection, job: str, task: Task) -> None:
    log_to(task.folder / "log.txt")
    try:
        for message in pkgutil.resolve_name(job)(task):
            connection.send(message)
    except Exception as error:
        connection.send(describe(error))


class _Examination:
    """One task's process, or several in turn if a precision crashes before the last."""

    def __init__(self, context: Context, job: str, task: Task, timeout: float) -> None:
        self._context, self._job, self._task, self._timeout = context, job, task, timeout
        self.result = Result(task.entry.name)
        task.folder.mkdir(parents=True, exist_ok=True)
        self._start()

    def remaining(self) -> tuple[str, ...]:
        return self._task.precisions[len(self.result.outcomes) :]

    def deadline(self) -> float:
        return self._since + self._timeout

    def _start(self) -> None:
        self.connection, theirs = self._context.Pipe(duplex=False)
        task = replace(self._task, precisions=self.remaining())
        self._process = self._context.Process(target=_serve, args=(theirs, self._job, task), daemon=True)
        self._process.start()
        theirs.close()
        self._step, self._since = Step("start", NOT_EXPORTED), time.monotonic()

    def stop(self) -> None:
        self._process.kill()
        self.connection.close()

    def _receive(self) -> Step | ImportTime | Outcome | str:
        """A string says how the job failed."""
        if not self.connection.poll():
            return f"no answer in {self._timeout:g} s"
        try:
            message: Step | ImportTime | Outcome | str = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            status = self._process.exitcode or 0
            return f"the process ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}"
        return message

    def advance(self) -> None:
        """To be called when a message waits or the deadline has passed."""
        now, phase = time.monotonic(), self._step.phase
        self.result.seconds[phase] = round(self.result.seconds.get(phase, 0) + now - self._since, 3)
        self._since = now
        message = self._receive()
        if isinstance(message, Step):
            self._step = message
            self.result.exporter = message.exporter or self.result.exporter
            if message.resized is not None:
                self.result.resized = message.resized
            return
        if isinstance(message, ImportTime):
            self.result.import_time = message
            return
        outcome = Outcome(self._step.blame, f"{phase}: {message}") if isinstance(message, str) else message
        for precision in self.remaining() if outcome.verdict == NOT_EXPORTED else self.remaining()[:1]:
            self.result.outcomes[precision] = outcome
        if not self.remaining():
            self.stop()
        elif isinstance(message, str) or outcome.verdict == CRASHED:
            self.stop()
            self._start()


def examine_all(
    context: Context, job: str, tasks: Sequence[Task], jobs: int, timeout: float, last_start: float
) -> Iterator[Result]:
    """Yields results as they come. `timeout` is for one phase, and `last_start` is on the clock of `time.monotonic`."""
    waiting = deque(tasks)
    running: list[_Examination] = []
    try:
        while True:
            while waiting and len(running) < jobs and time.monotonic() < last_start:
                running.append(_Examination(context, job, waiting.popleft(), timeout))
            if not running:
                return
            patience = min(one.deadline() for one in running) - time.monotonic()
            ready = wait([one.connection for one in running], max(0, patience))
            for one in list(running):
                if one.connection in ready or time.monotonic() >= one.deadline():
                    one.advance()
                if not one.remaining():
                    running.remove(one)
                    yield one.result
    finally:
        for one in running:
            one.stop()
