"""Formats and checks the sources with clang-format, clang-tidy, ruff and mypy."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtool import environment, tidy
from devtool.common import ROOT, DevError, job_count, say

CPP_SUFFIXES = (".h", ".cpp", ".cuh")
PYTHON_SUFFIXES = (".py", ".pyi")


def source_files(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The C++ and the Python files under `paths`, or in the whole repository, that git does not ignore."""
    resolved = [Path(path).resolve() for path in paths]
    for path in resolved:
        if not path.exists() or not path.is_relative_to(ROOT):
            raise DevError(f"no such file or folder in the repository: {path}")
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *map(str, resolved)]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    files = sorted({name for name in listed if (ROOT / name).is_file()})
    return (
        [name for name in files if name.endswith(CPP_SUFFIXES)],
        [name for name in files if name.endswith(PYTHON_SUFFIXES) or name == "dev"],
    )


def clang_tool(name: str) -> str:
    return str(environment.ensure_conda_packages("lint", "tools/lint-packages.txt") / "bin" / name)


def passes(prefix: Path, command: Sequence[str], record: Path | None) -> bool:
    """Runs a check. Creates `record` if it passes, and prints what it said if not."""
    variables = environment.variables(prefix)
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    elif record is not None:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return result.returncode == 0


def run_all(prefix: Path, checks: Sequence[tuple[Sequence[str], Path | None]], jobs: int) -> None:
    """Runs every check even if one fails, so that one run shows all that is wrong."""
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda check: passes(prefix, *check), checks))
    if failed := sorted({Path(command[0]).name for (command, _), passed in zip(checks, results) if not passed}):
        raise DevError(f"{', '.join(failed)} found problems")


def format_sources(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    commands = [[clang_tool("clang-format"), "-i", *cpp]] if cpp else []
    if python:
        commands += [["ruff", "check", "--select", "I", "--fix", *python], ["ruff", "format", *python]]
    run_all(prefix, [(command, None) for command in commands], jobs=1)


def lint(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    say(f"checking {len(cpp)} C++ and {len(python)} Python files")
    commands = [[clang_tool("clang-format"), "--dry-run", "--Werror", *cpp]] if cpp else []
    if python:
        commands += [["ruff", "format", "--check", *python], ["ruff", "check", *python], ["mypy"]]
    slow = tidy.pending_checks(prefix, clang_tool("clang-tidy"), cpp) if cpp else []
    run_all(prefix, [*((command, None) for command in commands), *slow], job_count())
