"""The `propfan` command of an installed wheel, and `python -m propfan`: hands over to the real program."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).resolve().parent
    in_wheel, in_build_folder = package / "bin/propfan", package.parents[1] / "bin/propfan"
    os.environ.setdefault("PROPFAN_PYTHON", sys.executable)  # for the jobs of _extras.py
    os.execv(in_wheel if in_wheel.exists() else in_build_folder, ["propfan", *sys.argv[1:]])


if __name__ == "__main__":
    main()
