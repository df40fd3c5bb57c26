"""Does the work for which the `propfan` command needs a Python package; src/cli/extras.cpp starts it.

The result goes to stdout. So does the message of a failure, whose exit status is 3 if the model is not supported and 4
otherwise, since Python has its own uses for 1 and 2.
"""

import os
import signal
import sys

from propfan._build import load
from propfan._error import Error
from propfan._paddle import from_paddle
from propfan._tensorrt import build_plan


def _tensorrt(onnx_path: str, engine_path: str, workspace_bytes: str = "") -> bytes:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait until TensorRT is done
    engine = load(engine_path, device="none")
    return build_plan(onnx_path, engine, int(workspace_bytes) if workspace_bytes else None)


def main(job: str, *arguments: str) -> int:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what a library prints is no part of the result
        try:
            answer.write(from_paddle(*arguments) if job == "paddle" else _tensorrt(*arguments))
        except Error as error:
            answer.write(str(error).encode(errors="surrogateescape"))
            return 3 if error.code == "unsupported" else 4
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
