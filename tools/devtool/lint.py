"""Formats and checks the sources with clang-format, clang-tidy, ruff and mypy."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtool import build, environment
from devtool.common import ROOT, DevError, job_count, locked, run, say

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


def passes(prefix: Path, command: Sequence[str]) -> bool:
    """Runs a check, and prints what it said if it fails."""
    variables = environment.variables(prefix)
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def run_all(prefix: Path, commands: Sequence[Sequence[str]], jobs: int) -> None:
    """Runs every command even if one fails, so that one run shows all that is wrong."""
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda command: passes(prefix, command), commands))
    if failed := sorted({Path(command[0]).name for command, passed in zip(commands, results) if not passed}):
        raise DevError(f"{', '.join(failed)} found problems")


def format_sources(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    commands = [[clang_tool("clang-format"), "-i", *cpp]] if cpp else []
    if python:
        commands += [["ruff", "check", "--select", "I", "--fix", *python], ["ruff", "format", *python]]
    run_all(prefix, commands, jobs=1)


def tidy_commands(prefix: Path, files: Sequence[str]) -> list[list[str]]:
    """One for each of `files` that the build compiles. Headers are checked through the files that include them."""
    build.configure(prefix)
    folder = environment.build_folder()
    with locked(folder / "dev.lock"):
        run([prefix / "bin/ninja", "-C", folder, "build.ninja"], environment.variables(prefix), quiet=True)
    compiled = {Path(entry["file"]) for entry in json.loads((folder / "compile_commands.json").read_text())}
    command = [
        clang_tool("clang-tidy"),
        "--quiet",
        f"-p={folder}",
        f"--header-filter=^{re.escape(str(ROOT))}/(include|src|python|tests)/",
        f"--extra-arg=--sysroot={prefix}/{environment.TARGET}/sysroot",
        "--extra-arg=-w",  # the compiler's warnings come from the build
    ]
    return [[*command, name] for name in files if ROOT / name in compiled]


def lint(prefix: Path, paths: Sequence[str]) -> None:
    cpp, python = source_files(paths)
    commands = []
    if python:
        commands += [["ruff", "format", "--check", *python], ["ruff", "check", *python], ["mypy"]]
    if cpp:
        commands += [[clang_tool("clang-format"), "--dry-run", "--Werror", *cpp], *tidy_commands(prefix, cpp)]
    say(f"checking {len(cpp)} C++ and {len(python)} Python files")
    run_all(prefix, commands, job_count())
