"""Builds the fuzzer and runs its targets: `./dev exec python tests/fuzz/run.py [TARGET...] [--minutes 15]`.

What it learns stays in build-fuzz/TARGET, so a later run goes on from there. Inputs that fail are put in
build-fuzz/findings, and `--replay` runs those again.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "tools")]
from devtool import common, environment  # noqa: E402
from fuzz.seeds import SEEDS  # noqa: E402

FOLDER = ROOT / "build-fuzz"
FINDINGS = FOLDER / "findings"
# An input that asks for much memory must get an error, as it would under a cap.
ASAN = "allocator_may_return_null=1:max_allocation_size_mb=8:quarantine_size_mb=32:malloc_context_size=8"
LIMITS = ["-timeout=30", "-rss_limit_mb=3000", "-malloc_limit_mb=1000000000"]


def build():
    """Returns the folder of clang's programs."""
    prefix = Path(sys.prefix)
    clang = environment.ensure_conda_packages("fuzz", "tools/fuzz-packages.txt") / "bin"
    flags = f"--driver-mode=g++ --target={environment.TARGET} --gcc-toolchain={prefix}"
    flags += f" --sysroot={prefix / environment.TARGET}/sysroot"
    options = [f"-DCMAKE_CXX_COMPILER={clang}/clang-22", f"-DCMAKE_CXX_FLAGS={flags}"]
    options += [f"-DCMAKE_EXE_LINKER_FLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT / "tests/fuzz", "-B", FOLDER, *options], check=True)
    subprocess.run(["ninja", "-C", FOLDER, f"-j{common.job_count()}"], check=True)
    return clang


def corpus(target):
    folder = FOLDER / target
    if not folder.exists():
        seeds = list(SEEDS[target]())
        folder.mkdir()
        for seed in seeds:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(SEEDS)}; the default is all")
    parser.add_argument("--minutes", type=float, default=15, help="for each target")
    parser.add_argument("--replay", action="store_true", help="only run the findings")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(SEEDS):
        parser.error(f"there is no target {unknown.pop()}")

    clang = build()
    FINDINGS.mkdir(exist_ok=True)
    failed = []
    for target in arguments.targets or SEEDS:
        if arguments.replay:
            runs = [[path] for path in sorted(FINDINGS.glob(f"{target}-*"))]
        else:
            seconds = f"-max_total_time={round(arguments.minutes * 60)}"
            runs = [[corpus(target), seconds, f"-artifact_prefix={FINDINGS}/{target}-", "-print_final_stats=1"]]
        variables = {"PROPFAN_FUZZ": target, "ASAN_OPTIONS": ASAN, "UBSAN_OPTIONS": "print_stacktrace=1"}
        variables["PATH"] = f"{os.environ['PATH']}:{clang}"
        if any(subprocess.call([FOLDER / "fuzzer", *LIMITS, *run], env=os.environ | variables) for run in runs):
            failed.append(target)
    sys.exit(f"findings in {FINDINGS}: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
