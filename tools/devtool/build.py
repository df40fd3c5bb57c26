"""Configures and builds the project with CMake."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from devtool import environment
from devtool.common import job_count, locked, run

PYTHON311_PACKAGES = ("python311", "tools/python311-packages.txt")
ONNXRUNTIME_PACKAGES = ("onnxruntime", "tools/onnxruntime-packages.txt")


def has_gpu() -> bool:
    """Whether NVIDIA's driver has a device; under WSL that is /dev/dxg and a library of its own."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def cuda_packages() -> tuple[str, str]:
    """Without a GPU nothing here would load NVIDIA's libraries, which take gigabytes."""
    return ("cuda", "tools/cuda-packages.txt") if has_gpu() else ("cuda-headers", "tools/cuda-header-packages.txt")


def installed(name: str, file_name: str) -> str:
    """The folder of some optional packages; empty if nothing has needed them yet."""
    folder = environment.conda_folder(name, file_name)
    return str(folder) if environment.is_complete(folder) else ""


def run_cmake(prefix: Path, *, cuda: bool) -> None:
    """Runs CMake if the folder is new or the choices have changed; Ninja does it for all other reasons."""
    folder = environment.build_folder()
    options = [
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DPROPFAN_CUDA={'ON' if cuda else 'OFF'}",
        f"-DPROPFAN_CUDA_ROOT={installed(*cuda_packages())}",
        f"-DPROPFAN_PYTHON311_ROOT={installed(*PYTHON311_PACKAGES)}",
        f"-DPROPFAN_ONNXRUNTIME_ROOT={environment.ensure_conda_packages(*ONNXRUNTIME_PACKAGES)}",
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


def configure(prefix: Path, *, cuda: bool = True) -> None:
    """`cuda` says whether to build the CUDA back end where its headers are found; $PROPFAN_CUDA overrides it."""
    choice = os.environ.get("PROPFAN_CUDA")
    cuda = choice != "0" if choice else cuda
    run_cmake(prefix, cuda=cuda)
    found = "PROPFAN_CUDA_FOUND:INTERNAL=ON" in (environment.build_folder() / "CMakeCache.txt").read_text()
    if cuda and not found and (choice or has_gpu()):
        environment.ensure_conda_packages(*cuda_packages())
        run_cmake(prefix, cuda=True)


def build(prefix: Path, arguments: Sequence[str] = (), *, cuda: bool = True) -> None:
    """Builds the targets in `arguments`, or all. Ninja's own options, such as -j, may be among them."""
    folder = environment.build_folder()
    with locked(folder / "dev.lock"):
        configure(prefix, cuda=cuda)
        run([prefix / "bin/ninja", "-C", folder, f"-j{job_count()}", *arguments], environment.variables(prefix))
