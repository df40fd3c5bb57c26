"""Formats and checks the sources with clang-format, clang-tidy, ruff and mypy."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from pathlib import Path

from devtool import build, environment
from devtool.common import ROOT, DevError, job_count, run

CPP_SUFFIXES = (".h", ".cpp", ".cuh")
PYTHON_SUFFIXES = (".py", ".pyi")


def source_files(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The C++ and the Python files under `paths`, or in the whole repository, that git does not ignore."""
    resolved = [Path(path).resolve() for path in paths]
    for path in resolved:
        if not path.exists():
            raise DevError(f"no such file or folder: {path}")
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *map(str, resolved)]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    files = sorted({name for name in listed if (ROOT / name).is_file()})
    return (
        [name for name in files if name.endswith(CPP_SUFFIXES)],
        [name for name in files if name.endswith(PYTHON_SUFFIXES) or name == "dev"],
    )


def format_sources(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    variables = environment.variables(prefix)
    if cpp:
        run(["clang-format", "-i", *cpp], variables)
    if python:
        run(["ruff", "check", "--quiet", "--select", "I", "--fix", *python], variables)
        run(["ruff", "format", "--quiet", *python], variables)


def lint(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    variables = environment.variables(prefix)
    if python:
        run(["ruff", "format", "--quiet", "--check", *python], variables)
        run(["ruff", "check", "--quiet", *python], variables)
        run(["mypy"], variables)
    if cpp:
        run(["clang-format", "--dry-run", "--Werror", *cpp], variables)
    if units := [name for name in cpp if name.endswith(".cpp")]:
        build.configure(prefix)
        run(["run-clang-tidy", "-quiet", f"-j{job_count()}", "-p", environment.build_folder(), *units], variables)
