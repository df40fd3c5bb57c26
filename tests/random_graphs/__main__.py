"""Checks many seeds: from tests/, `../dev exec python -m random_graphs FIRST COUNT --device cpu`."""

import argparse
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from random_graphs.check import failure_of, log_warnings


def main():
    parser = argparse.ArgumentParser(
        prog="random_graphs", description="Compare engines with ONNX Runtime on random graphs."
    )
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many graphs")
    parser.add_argument("--device", nargs="+", default=["reference", "cpu"], help="also `emulator`")
    parser.add_argument("--precision", nargs="+", default=["model"], choices=["model", "fp16"])
    parser.add_argument("--largest", type=float, metavar="ELEMENTS", help="real sizes, with tensors of up to so many")
    parser.add_argument("--for-gpu", action="store_true", help="start each with a pattern that the GPU rewrites")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    arguments = parser.parse_args()

    largest = arguments.largest and int(arguments.largest)
    check = functools.partial(
        failure_of, devices=arguments.device, precisions=arguments.precision, largest=largest, for_gpu=arguments.for_gpu
    )
    seeds = range(arguments.first, arguments.first + arguments.count)
    failures = 0
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), log_warnings) as pool:
        for seed, failure in zip(seeds, pool.map(check, seeds), strict=True):
            print(f"seed {seed} is done", end="\r", file=sys.stderr)  # if a process dies, the fault comes just after
            if failure:
                failures += 1
                print(failure, end="\n\n", flush=True)
    print(f"{failures} of {arguments.count} graphs failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
