"""Turns Paddle's inference models into ONNX, with paddle2onnx."""

import contextlib
import ctypes
import importlib.metadata
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from propfan import _arguments
from propfan._error import Error
from propfan._paddle_weights import check_weights
from propfan._types import Buffer, Path

SUFFIXES = (".pdmodel", ".json")

# It runs in a process of its own, since it aborts on what it cannot convert. Given a file to save to, it would also
# run an optimiser that installs packages.
_CONVERT = """
import pathlib, sys, paddle2onnx
pathlib.Path("out.onnx").write_bytes(paddle2onnx.export(sys.argv[1], sys.argv[2], opset_version=17))
"""
_REMOVE = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1])"


def from_paddle(model: Path | Buffer, params: Path | Buffer | None = None) -> bytes:
    """Converts a Paddle inference model to ONNX for `build`. A quantised one gets its scales as Q/DQ nodes.

    Args:
        model: a .pdmodel or .json file, or its content.
        params: the .pdiparams file or its content, which is b"" for a model with no weights. The default is the file
            beside the model's.
    """
    program = _read("model", model)
    if params is None:
        if isinstance(model, Buffer):
            raise _arguments.refuse("params", "the .pdiparams file of a model that is given as bytes", params)
        params = os.path.splitext(model)[0] + ".pdiparams"
    weights = _read("params", params)
    is_json = program.lstrip().startswith(b"{") and re.search(rb'"magic"\s*:\s*"pir"', program) is not None
    if not is_json and not program.startswith(b"\n"):  # the tag of a ProgramDesc's first block
        raise Error("invalid_model", "the model is neither Paddle's .json nor its .pdmodel")
    check_weights(program, is_json, weights)
    _check_converter(is_json)

    files = ["model.json" if is_json else "model.pdmodel", "model.pdiparams" if weights else ""]
    with _private_folder() as (folder, lease), contextlib.ExitStack() as stack:
        # The converter wants paths with these suffixes. They lead to files in memory, so the weights stay off the disk.
        handles = [lease]
        for name, content in ((files[0], program), ("model.pdiparams", weights), ("out.onnx", b"")):
            file = stack.enter_context(_file_in_memory())
            file.write(content)
            file.flush()
            handles.append(file.fileno())
            (folder / name).symlink_to(f"/proc/self/fd/{file.fileno()}")
        command = [sys.executable, "-P", "-W", "ignore", "-c", _CONVERT, *files]
        variables = os.environ | {"TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        result = subprocess.run(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=handles,
            check=False,
        )
        if result.returncode != 0 or (folder / "out.onnx").stat().st_size == 0:
            raise _failure((result.stdout + result.stderr).decode(errors="replace"))
        return (folder / "out.onnx").read_bytes()


def _file_in_memory() -> BinaryIO:
    """Pythons that are built for old C libraries, as conda's are, lack `os.memfd_create`."""
    close_on_exec = 1
    handle = ctypes.CDLL(None, use_errno=True).memfd_create(b"propfan", close_on_exec)
    if handle < 0:
        raise Error("io", f"cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    return os.fdopen(handle, "wb")


@contextlib.contextmanager
def _private_folder() -> Iterator[tuple[pathlib.Path, int]]:
    """A folder and a file handle. If the processes that hold the handle are killed, another removes the folder.

    paddle2onnx 2 saves a temporary copy of a .pdmodel and its weights, which must not outlast the call.
    """
    with tempfile.TemporaryDirectory(prefix="propfan-") as name:
        command = [sys.executable, "-I", "-S", "-c", _REMOVE, name]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as guard:
            assert guard.stdin is not None
            try:
                yield pathlib.Path(name), guard.stdin.fileno()
            finally:
                shutil.rmtree(name, ignore_errors=True)
                guard.kill()  # a child that another thread has forked could hold the handle for long


def _read(name: str, source: object) -> bytes:
    if isinstance(source, Buffer):
        return bytes(source)
    path = _arguments.path(name, source)
    try:
        return pathlib.Path(path).read_bytes()
    except OSError as error:
        raise Error("io", f"cannot read '{path}': {error.strerror}") from None


def _check_converter(is_json: bool) -> None:
    try:
        version = importlib.metadata.version("paddle2onnx")
    except importlib.metadata.PackageNotFoundError:
        raise Error("invalid_argument", "a Paddle model needs paddle2onnx: pip install 'propfan[paddle]'") from None
    if is_json and version.startswith(("0.", "1.")):
        raise Error("unsupported", f"paddle2onnx {version} cannot read a .json model: pip install 'propfan[paddle]'")


def _failure(log: str) -> Error:
    if "Only support e4m3 or e5m2" in log:
        advice = "save the model as .pdmodel and pip install 'propfan[paddle-int8]'"
        return Error("unsupported", f"paddle2onnx 2 cannot convert an INT8 model: {advice}")
    lines = re.sub(r"\x1b\[[\d;]*m", "", log).splitlines()
    reasons = [line.strip() for line in lines if re.search(r"error|fail|support", line, re.IGNORECASE)]
    code = "unsupported" if re.search("not support|unsupported op", log, re.IGNORECASE) else "invalid_model"
    return Error(code, "paddle2onnx could not convert the model:\n" + "\n".join(reasons[:8] or lines[-8:]))
