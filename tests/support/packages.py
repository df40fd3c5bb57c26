"""Pythons with the large packages that only some slow tests need."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from devtool import environment
from devtool.common import locked
from support.paths import ROOT

# These lists also see the packages of "torch".
NEED_TORCH = ("applications",)


def python_with(name):
    """A Python that has the packages in tests/packages/NAME.txt, installed at first use and kept with the toolchain.

    It also sees the packages of the tests' own Python, unless its list asks for other versions. "torch" is the
    benchmarks' Python, so that PyTorch is installed once.
    """
    prefix = Path(sys.base_prefix)
    if name == "torch":
        return environment.ensure_bench_python(prefix)
    file_name = f"tests/packages/{name}.txt"
    folder = prefix.with_name(f"{prefix.name}-{name}-{environment.digest(environment.read_packages(file_name))}")
    with locked(folder.with_suffix(".venv-lock")):
        if not (folder / "bin/python").exists():
            run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder)
    if name in NEED_TORCH:
        site = sysconfig.get_path("purelib", vars={"base": "."})
        (folder / site / "torch.pth").write_text(f"{python_with('torch').parents[1] / site}\n")
    environment.ensure_python_packages(folder, file_name)
    return folder / "bin/python"


def variables_of(python):
    """The process environment in which `python` and its packages' commands come first."""
    return os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}


def run(*command, **options):
    """Returns the output of a command, which must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_tests_with(name, *arguments, start=()):
    """Runs pytest in `python_with(name)`, by default on tests/packages/NAME_cases.py. None may be skipped.

    `start` is a command that runs the rest of its line.
    """
    python = python_with(name)
    arguments = arguments or [f"tests/packages/{name}_cases.py"]
    options = ["--all", "-q", "-p", "no:cacheprovider", "--device", "cpu"]
    output = run(*start, python, "-m", "pytest", *options, *arguments, cwd=ROOT, env=variables_of(python), timeout=1800)
    assert "skipped" not in output.splitlines()[-1], output
