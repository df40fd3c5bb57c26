"""Creates the conda-forge environment that holds the compiler and all dependencies, and describes it."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
from pathlib import Path

from devtool import conda
from devtool.common import ROOT, DevError, cache_root, locked, run, say

TARGET = "x86_64-conda-linux-gnu"

# Flags and search paths meant for the system's toolchain or Python would mix its files into ours.
FOREIGN_VARIABLES = ("CFLAGS", "CPPFLAGS", "CXXFLAGS", "LDFLAGS", "CPATH", "CPLUS_INCLUDE_PATH", "PYTHONHOME")


def read_packages(file_name: str) -> list[str]:
    lines = (ROOT / file_name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def digest(packages: list[str]) -> str:
    return hashlib.sha256("".join(f"{package}\n" for package in packages).encode()).hexdigest()[:12]


def conda_folder(name: str, file_name: str) -> Path:
    """Its name has the hash of the package list, so a changed list makes a new folder."""
    return (cache_root() / f"{name}-{digest(read_packages(file_name))}").resolve()


def is_complete(prefix: Path) -> bool:
    return (prefix / ".complete").exists()


def ensure_conda_packages(name: str, file_name: str) -> Path:
    prefix = conda_folder(name, file_name)
    if not is_complete(prefix):
        with locked(prefix.with_suffix(".lock")):
            if not is_complete(prefix):
                say(f"installing the packages in {file_name} into {prefix}")
                shutil.rmtree(prefix, ignore_errors=True)
                conda.create(prefix, read_packages(file_name))
                (prefix / ".complete").touch()
    return prefix


def ensure_python_packages(prefix: Path, file_name: str) -> None:
    packages = read_packages(file_name)
    complete = prefix / f".python-{digest(packages)}"
    if complete.exists():
        return
    with locked(prefix.with_suffix(".lock")):
        say(f"installing the packages in {file_name} into {prefix}")
        # pip would take what it finds on an inherited module path for installed.
        isolated = variables(prefix) | {"PYTHONPATH": ""}
        run([prefix / "bin/python", "-m", "pip", "install", "--no-compile", *packages], isolated, quiet=True)
        complete.touch()


def ensure_bench_python(prefix: Path) -> Path:
    """A Python that also has the benchmarks' peers. They take gigabytes and pin versions, so they stay apart."""
    folder = prefix.with_name(f"{prefix.name}-bench")
    if not (folder / "bin/python").exists():
        run([prefix / "bin/python", "-m", "venv", "--system-site-packages", "--without-pip", folder])
    ensure_python_packages(folder, "bench/requirements.txt")
    return folder / "bin/python"


def ensure() -> Path:
    """Installs what is missing and returns the environment's folder."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise DevError(f"Propfan builds on Linux for x86-64, and this is {platform.system()} on {platform.machine()}")
    prefix = ensure_conda_packages("env", "tools/conda-packages.txt")
    ensure_python_packages(prefix, "tools/python-packages.txt")
    return prefix


def build_folder() -> Path:
    preset = preset_name()
    return ROOT / ("build" if preset == "release" else f"build-{preset}")


def preset_name() -> str:
    return os.environ.get("PROPFAN_PRESET") or "release"


def variables(prefix: Path) -> dict[str, str]:
    """The process environment for commands. It sets no library path: what is built must find its own libraries."""
    result = {name: value for name, value in os.environ.items() if name not in FOREIGN_VARIABLES}

    def prepend(name: str, *folders: Path) -> None:
        result[name] = os.pathsep.join(filter(None, [*map(str, folders), result.get(name)]))

    prepend("PATH", build_folder() / "bin", prefix / "bin")
    prepend("PYTHONPATH", build_folder() / "python")
    result["PYTHONNOUSERSITE"] = "1"
    result["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report each test and benchmark to its makers
    result["CMAKE_PREFIX_PATH"] = str(prefix)
    result["CXX"] = str(prefix / "bin" / f"{TARGET}-g++")
    # With paths made relative to the checkout, all checkouts share their compiled objects.
    result.setdefault("CCACHE_DIR", str(cache_root() / "ccache"))
    result["CCACHE_BASEDIR"] = str(ROOT)
    result["CCACHE_NOHASHDIR"] = "1"
    result["CCACHE_DEPEND"] = "1"
    # Without these, ccache skips the files that use a precompiled header, or shares none of them.
    result["CCACHE_SLOPPINESS"] = "pch_defines,time_macros"
    result["CCACHE_PCH_EXTSUM"] = "1"
    return result
