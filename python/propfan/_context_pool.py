"""The contexts on which `Engine.run` runs."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from propfan._context import Context, Event

# A period ends after this many runs or this many seconds, whichever comes first.
_PERIOD_RUNS = 256
_PERIOD_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class _Member:
    context: Context
    largest: float = -1  # bytes of the largest inputs that it holds memory for; -1 if it holds none
    needed_in: int = 0  # the last period in which it had inputs of at least half that


class ContextPool:
    """Gives each run a context to itself. A context frees the memory that it has not needed for a whole period.

    It takes no lock, which a fork could leave held: a member belongs to the thread that has popped it.
    """

    def __init__(self) -> None:
        self._idle: list[_Member] = []
        self._period = 0
        self._runs_left = _PERIOD_RUNS
        self._period_end = time.monotonic() + _PERIOD_SECONDS

    def run(
        self, make: Callable[[], Context], inputs: Mapping[str, Any], timeout: float | None, cancel: Event | None
    ) -> dict[str, Any]:
        member = self._take() or _Member(make())
        size = math.inf  # after a failure, there is no telling what it holds
        try:
            results = member.context.run(inputs, timeout=timeout, cancel=cancel)
            size = 0
            for value in inputs.values():
                size += getattr(value, "nbytes", 0)
            return results
        finally:
            if 2 * size >= member.largest:
                member.largest = max(member.largest, size)
                member.needed_in = self._period
            self._idle.append(member)
            self._runs_left -= 1
            if self._runs_left <= 0 or time.monotonic() > self._period_end:
                self._runs_left, self._period_end = _PERIOD_RUNS, time.monotonic() + _PERIOD_SECONDS
                self._period += 1
                self.release_memory(unless_needed_since=self._period - 1)

    def release_memory(self, unless_needed_since: float = math.inf) -> None:
        """Of the contexts that no thread is using."""
        for member in list(self._idle):
            if member.largest < 0 or member.needed_in >= unless_needed_since:
                continue
            try:
                self._idle.remove(member)
            except ValueError:
                continue
            member.context.release_memory()
            member.largest = -1
            self._idle.insert(0, member)

    def _take(self) -> _Member | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None
