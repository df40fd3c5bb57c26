"""Does the work for which the `propfan` command needs a Python package; src/cli/extras.cpp starts it.

The result goes to stdout. So does the message of a failure, whose exit status is 3 if the model is not supported and 4
otherwise, since Python has its own uses for 1 and 2.
"""

import sys

from propfan._build import load
from propfan._error import Error
from propfan._paddle import from_paddle
from propfan._tensorrt import build_plan


def _tensorrt(onnx_path: str, engine_path: str, workspace_bytes: str = "") -> bytes:
    engine = load(engine_path, device="none")
    return build_plan(onnx_path, engine, int(workspace_bytes) if workspace_bytes else None)


def main(job: str, *arguments: str) -> int:
    try:
        sys.stdout.buffer.write(from_paddle(*arguments) if job == "paddle" else _tensorrt(*arguments))
    except Error as error:
        sys.stdout.buffer.write(str(error).encode(errors="surrogateescape"))
        return 3 if error.code == "unsupported" else 4
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
