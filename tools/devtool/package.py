"""Packs the build into a wheel for Python users and an archive for C++ users."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

from devtool import build, environment
from devtool.common import ROOT, run

WHEEL_TAG = "cp311-abi3-manylinux_2_28_x86_64"

EXTRAS = {
    "cuda": ["nvidia-cuda-nvrtc>=13,<14", "nvidia-cublas>=13,<14", "nvidia-cudnn-cu13>=9,<10"],
    "onnxruntime": ["onnxruntime>=1.27"],
    "torch": ["torch>=2.11", "onnxscript>=0.7"],
    # paddle2onnx imports `packaging` without asking for it.
    "paddle": ["paddle2onnx>=2.1,<3", "paddlepaddle>=3,<4", "packaging"],
    "paddle-int8": ["paddle2onnx==1.3.1", "paddlepaddle>=3,<4"],
    # For users with a licence of their own. Nothing in this repository may install or run it.
    "tensorrt": ["tensorrt-rtx-cu13-bindings>=1.7,<2", "tensorrt-rtx-cu13-libs>=1.7,<2"],
}

METADATA = """\
Metadata-Version: 2.4
Name: propfan
Version: {version}
Summary: An ONNX inference engine for NVIDIA GPUs and CPUs
Requires-Python: >=3.11
Requires-Dist: numpy>=1.26
Requires-Dist: ml_dtypes>=0.5
{extras}Description-Content-Type: text/markdown

{readme}"""

# Packages whose code is in our binaries although no library of theirs is copied.
COMPILED_IN = ("cli11", "nlohmann_json", "dlpack", "nanobind")


def version() -> str:
    return str(re.findall(r"project\(propfan VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0])


def metadata() -> str:
    extras = ""
    for name, requirements in EXTRAS.items():
        extras += f"Provides-Extra: {name}\n"
        extras += "".join(f'Requires-Dist: {requirement}; extra == "{name}"\n' for requirement in requirements)
    return METADATA.format(version=version(), extras=extras, readme=(ROOT / "README.md").read_text())


def copy_licences(prefix: Path, tree: Path) -> None:
    """Adds the licence of each conda package that has code in `tree`."""
    shipped = {f"lib/{path.name.replace('-propfan', '')}" for path in (tree / "lib/propfan").iterdir()}
    for record in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if package["name"] in COMPILED_IN or shipped.intersection(package["files"]):
            folder = tree / "share/doc/propfan/third-party" / package["name"]
            folder.mkdir(parents=True)
            (folder / "PACKAGE").write_text(f"{package['name']} {package['version']}: {package.get('license')}\n")
            texts = Path(package.get("extracted_package_dir") or record) / "info/licenses"
            if texts.is_dir():
                shutil.copytree(texts, folder, dirs_exist_ok=True)


def set_rpath(prefix: Path, binary: Path, *folders: str) -> None:
    run([prefix / "bin/patchelf", "--set-rpath", ":".join(f"$ORIGIN/{folder}" for folder in folders), binary])


def install(prefix: Path, tree: Path) -> None:
    """Builds, and fills `tree` with bin/, lib/, include/ and share/."""
    # Packages and images go to other machines, so they get the CUDA back end whether or not this one has a GPU.
    os.environ.setdefault("PROPFAN_CUDA", "1")
    environment.ensure_conda_packages(*build.PYTHON311_PACKAGES)
    build.build(prefix, ["product", "propfan_python311"])
    run([prefix / "bin/cmake", "--install", environment.build_folder(), "--prefix", tree], quiet=True)
    copy_licences(prefix, tree)
    if (cuda := tree / "lib/libpropfan_cuda.so").exists():
        # The last two are where NVIDIA's wheels lie, seen from ours.
        set_rpath(prefix, cuda, ".", "propfan", "../../nvidia/cu13/lib", "../../nvidia/cudnn/lib")


def write_archive(tree: Path, folder: Path) -> Path:
    name = f"propfan-{version()}-linux-x86_64"
    path = folder / f"{name}.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=6) as archive:
        archive.add(tree, name)
    return path


def write_wheel(prefix: Path, tree: Path, folder: Path) -> Path:
    """Turns `tree` into the Python package, with the library and the command inside it."""
    shutil.copytree(ROOT / "python/propfan", tree, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    for module in (environment.build_folder() / "python/propfan").glob("*.so"):
        set_rpath(prefix, Path(shutil.copy(module, tree)), "lib", "lib/propfan")

    information = f"propfan-{version()}.dist-info"
    texts = {
        "METADATA": metadata(),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: propfan\nRoot-Is-Purelib: false\nTag: {WHEEL_TAG}\n",
        "entry_points.txt": (ROOT / "python/entry_points.txt").read_text(),
    }
    path = folder / f"propfan-{version()}-{WHEEL_TAG}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
        for file in sorted(filter(Path.is_file, tree.rglob("*"))):
            wheel.write(file, f"propfan/{file.relative_to(tree)}")
        for name, text in texts.items():
            wheel.writestr(f"{information}/{name}", text)
        lines = [record_line(name, wheel.read(name)) for name in wheel.namelist()]
        wheel.writestr(f"{information}/RECORD", "".join(lines) + f"{information}/RECORD,,\n")
    return path


def record_line(name: str, content: bytes) -> str:
    checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={checksum},{len(content)}\n"


def package(prefix: Path, folder: Path, *, archive: bool = True) -> list[Path]:
    """Leaves the files in `folder`, whole or not at all, and returns them with the wheel last."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        tree = scratch / "tree"
        install(prefix, tree)
        files = [write_archive(tree, scratch)] if archive else []
        files.append(write_wheel(prefix, tree, scratch))
        return [file.replace(folder / file.name) for file in files]
