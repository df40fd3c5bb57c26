"""Child processes that prepare side by side and then measure one at a time.

A job is a generator function, named as "module:function" so that the parent need not import PyTorch. It prepares,
yields once to say so, and after that yields results. A job that raises, crashes or hangs loses only the results that
it has not yielded yet.
"""

from __future__ import annotations

import atexit
import multiprocessing
import os
import pkgutil
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any


def describe(error: BaseException) -> str:
    """Prints the traceback and returns one line for a table."""
    traceback.print_exception(error, limit=-3)
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def progress(message: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {message}", file=sys.stderr, flush=True)


def _serve(connection: Connection, job: str, arguments: tuple[Any, ...]) -> None:
    try:
        steps = pkgutil.resolve_name(job)(*arguments)
        next(steps)
        connection.send(("ready", None))
        connection.recv()
        for result in steps:
            connection.send(("result", result))
        connection.send(("done", None))
    except Exception as error:
        connection.send(("failed", describe(error)))


class Worker:
    """Starts preparing at once. After a failure, `problem` says what went wrong."""

    def __init__(self, job: str, *arguments: Any) -> None:
        # A forked child could not use CUDA.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, job, arguments))
        self._process.start()
        atexit.register(self.stop)
        theirs.close()
        self._ready = False
        self.problem = ""

    def _receive(self, deadline: float) -> tuple[str, Any]:
        try:
            if self._connection.poll(max(0, deadline - time.monotonic())):
                kind, content = self._connection.recv()
            else:
                kind, content = "failed", "timed out"
        except (EOFError, ConnectionError):
            self._process.join(5)
            kind, content = "failed", f"the process ended with status {self._process.exitcode}"
        if kind == "failed":
            self.problem = content
            self.stop()
        return kind, content

    def wait_until_ready(self, deadline: float) -> bool:
        """`deadline` is on the clock of `time.monotonic`."""
        if not self._ready and not self.problem:
            self._ready = self._receive(deadline)[0] == "ready"
        return self._ready

    def results(self, timeout: float) -> list[Any]:
        """Lets the job run to its end."""
        deadline = time.monotonic() + timeout
        results: list[Any] = []
        if self.wait_until_ready(deadline):
            self._connection.send("go")
            while (message := self._receive(deadline))[0] == "result":
                results.append(message[1])
        self.stop()
        return results

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def run_job(job: str, *arguments: Any, timeout: float) -> tuple[list[Any], str]:
    """Runs a job from start to end in a new process; returns its results and its problem, if any."""
    worker = Worker(job, *arguments)
    return worker.results(timeout), worker.problem
