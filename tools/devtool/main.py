"""Usage: ./dev COMMAND [ARGUMENT...]

Every command first installs what it needs, into a per-user cache folder.

  demo [QUESTION [TEXT...]]  build, then rank sentences against a question with a pretrained model
  build [TARGET...] [-jN]    build; leaves build/bin/propfan, build/lib and build/python
  test [--all] [PYTEST...]   build and run the tests; --all adds those that take minutes
  format [PATH...]           format the sources
  lint [PATH...]             check them with clang-format, clang-tidy, ruff and mypy
  bench [ARGUMENT...]        build and run the benchmarks; installs PyTorch
  package [FOLDER]           leave a wheel and a C++ archive in FOLDER (dist)
  exec COMMAND...            run a command in the environment, with the Python module importable

Variables:
  PROPFAN_CUDA=0|1            0: build no CUDA back end; 1: build it, and fetch CUDA if there is no toolkit
  PROPFAN_PRESET=NAME         release (the default), debug, sanitize or threads; the others build in build-NAME
  PROPFAN_DEV_CACHE=FOLDER    where environments and compiled objects are kept (~/.cache/propfan-dev)
  CMAKE_BUILD_PARALLEL_LEVEL  the number of jobs
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from devtool import build, environment, lint, package
from devtool.common import ROOT, DevError, say


def execute(prefix: Path, command: Sequence[str]) -> None:
    """Replaces this process, so that signals and the exit status are the command's own."""
    if not command:
        raise DevError("exec needs a command, as in: ./dev exec python")
    try:
        os.execvpe(command[0], list(command), environment.variables(prefix))
    except OSError as error:
        raise DevError(f"cannot run {command[0]}: {error.strerror}") from error


def demo(prefix: Path, arguments: Sequence[str]) -> None:
    build.build(prefix, ["product"], cuda=build.has_gpu())
    os.chdir(ROOT)
    execute(prefix, ["python", "examples/search.py", *arguments])


def make_packages(prefix: Path, arguments: Sequence[str]) -> None:
    if len(arguments) > 1 or any(argument.startswith("-") for argument in arguments):
        raise DevError("package takes one folder at most, and no options")
    for path in package.package(prefix, Path(arguments[0]).resolve() if arguments else ROOT / "dist"):
        print(path)


def test(prefix: Path, arguments: Sequence[str]) -> None:
    build.build(prefix)
    os.chdir(ROOT)
    execute(prefix, ["python", "-m", "pytest", *arguments])


def bench(prefix: Path, arguments: Sequence[str]) -> None:
    build.build(prefix, ["product"])
    os.chdir(ROOT)
    execute(prefix, [str(environment.ensure_bench_python(prefix)), "-m", "bench", *arguments])


COMMANDS: dict[str, Callable[[Path, Sequence[str]], None]] = {
    "demo": demo,
    "build": build.build,
    "test": test,
    "format": lint.format_sources,
    "lint": lint.lint,
    "bench": bench,
    "package": make_packages,
    "exec": execute,
}


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in ("-h", "--help", "help"):
        print(__doc__)
        return 0
    if not arguments or arguments[0] not in COMMANDS:
        if arguments:
            say(f"unknown command '{arguments[0]}'")
        print(__doc__, file=sys.stderr)
        return 2
    try:
        COMMANDS[arguments[0]](environment.ensure(), arguments[1:])
    except DevError as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
