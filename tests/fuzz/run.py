"""Builds the fuzzer and runs its targets: `./dev exec python tests/fuzz/run.py [TARGET...] [--minutes 15]`.

What it learns stays in build-fuzz/TARGET, so a later run goes on from there. Inputs that fail are put in
build-fuzz/findings, and `--replay` runs those again. All times are CPU time, so a busy machine does the same work.
"""

import argparse
import hashlib
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "tools")]
from devtool import common, environment  # noqa: E402
from fuzz.seeds import SEEDS  # noqa: E402

FOLDER = ROOT / "build-fuzz"
FINDINGS = FOLDER / "findings"
# The library of protobuf has no sanitizer, so it leaves poisoned what the inline functions of its arenas have poisoned.
ASAN = "allocator_may_return_null=1:detect_stack_use_after_return=0:quarantine_size_mb=8:allow_user_poisoning=0"
MOST_CRASHES = 8
# The entropic schedule spends most of the time on the slowest models, which have the most features.
OPTIONS = ["-entropic=0", "-timeout=0", "-rss_limit_mb=3000", "-malloc_limit_mb=1000000000"]


def build():
    """Returns the folder of clang's programs."""
    prefix = Path(sys.prefix)
    clang = environment.ensure_conda_packages("fuzz", "tools/fuzz-packages.txt") / "bin"
    flags = f"--driver-mode=g++ --target={environment.TARGET} --gcc-toolchain={prefix}"
    flags += f" --sysroot={prefix / environment.TARGET}/sysroot"
    options = [f"-DCMAKE_CXX_COMPILER={clang}/clang-22", f"-DCMAKE_CXX_FLAGS={flags}"]
    options += [f"-DCMAKE_EXE_LINKER_FLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT / "tests/fuzz", "-B", FOLDER, *options], check=True)
    subprocess.run(["ninja", "-C", FOLDER, "-k0", f"-j{common.job_count()}"], check=True)
    return clang


def corpus(target):
    folder = FOLDER / target
    if not folder.exists():
        seeds = list(SEEDS[target]())
        folder.mkdir()
        for seed in seeds:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    return folder


def start(target, clang, arguments, frames=2, **options):
    """`frames` of the stack are recorded with each allocation, which takes time. Finding leaks needs 2."""
    variables = {"PROPFAN_FUZZ": target, "PROPFAN_FINDINGS": f"{FINDINGS}/{target}-"}
    variables |= {"ASAN_OPTIONS": f"{ASAN}:malloc_context_size={frames}", "UBSAN_OPTIONS": "print_stacktrace=1"}
    variables |= {"PATH": f"{os.environ['PATH']}:{clang}"}
    command = [FOLDER / "fuzzer", *OPTIONS, f"-artifact_prefix={FINDINGS}/{target}-", *arguments]
    return subprocess.Popen(command, env=os.environ | variables, **options)


def fuzz(target, clang, seconds):
    """Starts again after a crash."""
    arguments, log, spent = [corpus(target), "-print_final_stats=1"], FOLDER / f"{target}.log", 0
    with log.open("wb") as output:
        for _ in range(MOST_CRASHES):
            process = start(target, clang, arguments, stderr=output)
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (max(round(seconds - spent), 1), resource.RLIM_INFINITY))
            _, status, usage = os.wait4(process.pid, 0)
            spent += usage.ru_utime + usage.ru_stime
            if status != 0 and not findings(target):
                sys.exit(f"the fuzzer itself failed; see {log}")
            if status == 0 or spent >= seconds:
                break
    inputs = sum(map(int, re.findall(rb"number_of_executed_units: (\d+)", log.read_bytes())))
    print(f"{target}: {inputs} inputs in {spent:.0f} s, {len(findings(target))} findings; see {log}", flush=True)


def findings(target):
    return sorted(path for path in FINDINGS.glob(f"{target}-*") if "slow-unit" not in path.name)


def replay(target, clang):
    """Removes the findings that no longer fail."""
    for path in findings(target):
        process = start(target, clang, [path], frames=20, stderr=subprocess.PIPE)
        output = process.communicate()[1].decode(errors="replace")
        if process.returncode != 0 or "finding: " in output:
            print(f"{path}\n{output}", flush=True)
        else:
            path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(SEEDS)}; the default is all")
    parser.add_argument("--minutes", type=float, default=15, help="for each target")
    parser.add_argument("--replay", action="store_true", help="only run the findings, and remove those that pass")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(SEEDS):
        parser.error(f"there is no target {unknown.pop()}")

    clang = build()
    FINDINGS.mkdir(exist_ok=True)
    targets = arguments.targets or list(SEEDS)
    for target in targets:
        if arguments.replay:
            replay(target, clang)
        else:
            fuzz(target, clang, arguments.minutes * 60)
    failed = [target for target in targets if findings(target)]
    sys.exit(f"findings in {FINDINGS}: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
