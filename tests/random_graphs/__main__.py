"""Checks many seeds: from tests/, `../dev exec python -m random_graphs FIRST COUNT --device cpu`."""

import argparse
import sys

import propfan
from random_graphs import check_seed

parser = argparse.ArgumentParser(
    prog="random_graphs", description="Compare engines with ONNX Runtime on random graphs."
)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, help="how many graphs")
parser.add_argument("--device", nargs="+", default=["reference", "cpu"])
parser.add_argument("--precision", nargs="+", default=["model"], choices=["model", "fp16"])
arguments = parser.parse_args()

propfan.set_logger(lambda _, message: print(message, file=sys.stderr), "warning")
failures = 0
for seed in range(arguments.first, arguments.first + arguments.count):
    print(f"seed {seed}", end="\r", file=sys.stderr)  # names the graph if the process dies
    try:
        check_seed(seed, arguments.device, arguments.precision)
    except AssertionError as error:
        failures += 1
        print(error, end="\n\n", flush=True)
print(f"{failures} of {arguments.count} graphs failed")
sys.exit(1 if failures else 0)
