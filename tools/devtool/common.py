"""Paths, messages and process helpers that all commands share."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class DevError(Exception):
    """A failure whose message is all that the user needs to see."""


def cache_root() -> Path:
    """The per-user folder that holds environments and the compiler cache, shared by all checkouts."""
    if chosen := os.environ.get("PROPFAN_DEV_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "propfan-dev"


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def run(command: Sequence[str | Path], variables: Mapping[str, str] | None = None, *, quiet: bool = False) -> None:
    """Runs a command in the repository's root. A quiet one shows its output only if it fails."""
    output = subprocess.PIPE if quiet else None
    errors = subprocess.STDOUT if quiet else None
    result = subprocess.run(command, cwd=ROOT, env=variables, stdout=output, stderr=errors, text=True, check=False)
    if result.returncode != 0:
        if quiet:
            sys.stderr.write(result.stdout)
        raise DevError(f"{Path(command[0]).name} failed with exit status {result.returncode}")


def job_count() -> int:
    return int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds an exclusive lock on a file, so that two commands never change one folder at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
