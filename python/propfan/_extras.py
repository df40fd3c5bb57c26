"""Does the work for which the `propfan` command needs a Python package; src/cli/extras.cpp starts it.

The result goes to stdout. So does the message of a failure, whose exit status is 3 if the model is not supported and 4
otherwise, since Python has its own uses for 1 and 2.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from propfan._build import load
from propfan._error import Error
from propfan._paddle import from_paddle
from propfan._tensorrt import build_plan


def _tensorrt(onnx_path: str, engine_path: str, workspace_bytes: str = "") -> bytes:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait until TensorRT is done
    engine = load(engine_path, device="none")
    return build_plan(onnx_path, engine, int(workspace_bytes) if workspace_bytes else None)


def _onnxruntime(onnx_path: str, folder: str) -> bytes:
    """Replaces the inputs in each N.npz of the folder with the outputs. names.json has the inputs' names."""
    try:
        import onnxruntime
    except ImportError as error:
        raise Error(
            "invalid_argument", f"it needs ONNX Runtime ({error}): pip install 'propfan[onnxruntime]'"
        ) from None
    try:
        session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
        for number, names in enumerate(json.loads(Path(folder, "names.json").read_bytes())):
            with np.load(path := Path(folder, f"{number}.npz")) as arrays:
                outputs = session.run(None, {name: arrays[f"arr_{place}"] for place, name in enumerate(names)})
            if not all(isinstance(output, np.ndarray) for output in outputs):
                raise TypeError("not all outputs are tensors")
            np.savez(path, *(output.astype(str) if output.dtype == object else output for output in outputs))
    except Exception as error:  # those of ONNX Runtime have no narrower base
        raise Error("invalid_argument", f"ONNX Runtime cannot be the reference: {error}") from None
    return b""


_JOBS: dict[str, Callable[..., bytes]] = {"paddle": from_paddle, "tensorrt": _tensorrt, "onnxruntime": _onnxruntime}


def main(job: str, *arguments: str) -> int:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what a library prints is no part of the result
        try:
            answer.write(_JOBS[job](*arguments))
        except Error as error:
            answer.write(str(error).encode(errors="surrogateescape"))
            return 3 if error.code == "unsupported" else 4
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
