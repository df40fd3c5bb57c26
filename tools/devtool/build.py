"""Configures and builds the project with CMake."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from devtool import environment
from devtool.common import job_count, locked, run


def configure(prefix: Path, *, cuda: bool = True) -> None:
    """Runs CMake if the folder is new or the choices have changed; Ninja does it for all other reasons."""
    folder = environment.build_folder()
    cuda = cuda and os.environ.get("PROPFAN_CUDA") != "0"
    options = [
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DPROPFAN_CUDA={'ON' if cuda else 'OFF'}",
        f"-DCMAKE_COMPILE_WARNING_AS_ERROR={'ON' if os.environ.get('CI') else 'OFF'}",
    ]
    record = folder / "dev-options.txt"
    previous = record.read_text().splitlines() if record.exists() else []
    if previous == options and (folder / "build.ninja").exists():
        return
    # CMake's cache remembers where it found each package, so another environment needs a fresh one.
    fresh = [] if previous[:1] == options[:1] else ["--fresh"]
    command: list[str | Path] = [prefix / "bin/cmake", "--preset", environment.preset_name(), *fresh, *options]
    run(command, environment.variables(prefix), quiet=True)
    record.write_text("\n".join(options))


def build(prefix: Path, arguments: Sequence[str] = (), *, cuda: bool = True) -> None:
    """Builds the targets in `arguments`, or all. Ninja's own options, such as -j, may be among them."""
    folder = environment.build_folder()
    with locked(folder / "dev.lock"):
        configure(prefix, cuda=cuda)
        run([prefix / "bin/ninja", "-C", folder, f"-j{job_count()}", *arguments], environment.variables(prefix))
