"""Times Propfan beside its peers. `check` compares whole models with FP32 PyTorch, `sweep` does so for over 200
architectures, `runtime` measures the library as a server uses it, `accuracy` measures what reduced precision costs,
`products` compares a GPU's products with its limits, and `chart` draws results."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import math
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import propfan
from bench import chart, check, cpu, gpu, report, runtime, suite, sweep
from bench.inputs import SIGNATURES, dynamic_axes
from bench.runtime import table
from bench.runtime.common import Setup
from bench.sweep import catalogue, driver
from bench.sweep.entries import label
from bench.sweep.variants import EXPORTER_CHOICES, Variant
from bench.sweep.verdicts import PRECISIONS
from bench.workers import core_count
from bench.workspace import EXPORTERS, Workspace


def _parser(command: str, description: str | None, timeout: float = 300) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("--device", default="auto", help="cpu or cuda[:N]; the default is a GPU where there is one")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("build/bench"),
        metavar="DIR",
        help="keeps exports, oracle outputs and engines",
    )
    parser.add_argument("--pretrained", action="store_true", help="take weights from the Hugging Face hub")
    parser.add_argument("--timeout", type=float, default=timeout, metavar="SECONDS", help="for any one step")
    return parser


def _device(name: str) -> str:
    if name != "auto":
        return name
    usable = [info.device for info in propfan.devices() if info.device.startswith("cuda") and not info.problem]
    return usable[0] if usable else "cpu"


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, got '{word}'")
    return int(word)


def _versions(*packages: str) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def run_check(words: list[str]) -> bool:
    parser = _parser("python -m bench check", check.__doc__)
    dynamic = [model for model in SIGNATURES if dynamic_axes(model)]
    parser.add_argument("--models", nargs="+", choices=dynamic, default=["resnet50", "bert", "minilm"])
    parser.add_argument("--exporter", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--precision", nargs="+", choices=suite.ERROR_BOUNDS, default=["fp32", "fp16"])
    options = parser.parse_args(words)
    workspace, device = Workspace(options.work, options.pretrained), _device(options.device)
    print(f"Relative L2 errors on {device}\n", flush=True)
    variants = itertools.product(options.models, options.exporter, options.precision)
    return check.run([check.Subject(workspace, device, *variant) for variant in variants], options.timeout)


def run_benchmark(words: list[str]) -> bool:
    parser = _parser("python -m bench", __doc__, timeout=900)  # one step compiles all the peers side by side
    parser.add_argument(
        "--suite", nargs="+", choices=("core", "wide"), default=["core"], help="8 architectures, 19 others, or both"
    )
    parser.add_argument("--cases", nargs="+", help="models, or cases such as bert:1x128, bert:1x128@tf32 or '*:1'")
    parser.add_argument("--extra", action="store_true", help="add four other models and other precisions")
    parser.add_argument("--only", choices=("propfan", "peers"))
    parser.add_argument("--precision", choices=suite.ERROR_BOUNDS, help="the default is fp16 on a GPU, else fp32")
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--threads", type=int, default=core_count(), help="for every contender on the CPU")
    parser.add_argument("--rounds", type=int, default=10, help="the turns that each contender gets on the CPU")
    parser.add_argument(
        "--parallel-builds", action="store_true", help="on a GPU: quicker, but disturbs tuning and build times"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="the default is results.json in the work folder")
    options = parser.parse_args(words)
    device = _device(options.device)
    on_gpu = device.startswith("cuda")
    choices = options.cases or ["*"]
    if options.extra:
        choices += [*suite.OTHER_MODELS, *(suite.OTHER_PRECISIONS if on_gpu else suite.OTHER_CPU_PRECISIONS)]
    precision = options.precision or ("fp16" if on_gpu else "fp32")
    suites = {
        "core": ("suite", suite.GPU_CASES if on_gpu else suite.CPU_CASES),
        "wide": ("wide suite", suite.WIDE_CASES),
    }
    try:
        cases = suite.select(dict(suites[name] for name in options.suite), choices, precision)
    except ValueError as error:
        parser.error(str(error))
    settings = suite.Settings(
        workspace=Workspace(options.work, options.pretrained),
        device=device,
        exporter=options.exporter,
        threads=options.threads,
        rounds=max(1, options.rounds),
        timeout=options.timeout,
        with_propfan=options.only != "peers",
        with_peers=options.only != "propfan",
        parallel_builds=options.parallel_builds,
    )
    setting: dict[str, Any] = {
        "hardware": gpu.hardware(device) if on_gpu else cpu.hardware(),
        "suite": " and ".join(options.suite),
        "exporter": settings.exporter,
        "weights": "pretrained" if options.pretrained else "random",
    }
    if on_gpu:
        setting |= {"details": gpu.details(device), "propfan": propfan.__version__}
        setting |= {"builds": "side by side" if settings.parallel_builds else "one at a time"} | _versions("torch")
    else:
        setting |= {"threads": settings.threads} | _versions("onnxruntime", "openvino")

    options.work.mkdir(parents=True, exist_ok=True)
    results: list[suite.Result] = []
    try:
        (gpu.run if on_gpu else cpu.run)(cases, settings, results)
    finally:
        print(report.as_markdown(setting, results), flush=True)
        path = options.json or options.work / "results.json"
        path.write_text(json.dumps(report.as_json(setting, results), indent=2) + "\n")
        print(f"{path} has all of this, with the hardware, the versions and the chosen tactics.")
    return not any(timing.problem for result in results for timing in result.timings)


def run_chart(words: list[str]) -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench chart", description=chart.__doc__)
    parser.add_argument("results", type=Path, help="the JSON of a run with Propfan and its peers")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    options = parser.parse_args(words)
    try:
        options.output.write_text(chart.draw(json.loads(options.results.read_text())))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return True


def run_runtime(words: list[str]) -> bool:
    parser = _parser("python -m bench runtime", runtime.__doc__)
    parser.add_argument("--topics", nargs="+", choices=table.TOPICS, default=table.TOPICS)
    parser.add_argument("--tiny", action="store_true", help="small models of the same kinds, to try the measurements")
    options = parser.parse_args(words)
    device = _device(options.device)
    print(f"The runtime on {gpu.hardware(device) if device.startswith('cuda') else cpu.hardware()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Workspace(options.work, options.pretrained), device, options.tiny, Path(folder))
        return table.run(setup, options.topics, options.timeout)


def run_accuracy(words: list[str]) -> bool:
    from bench import accuracy  # the other commands keep PyTorch out of this process

    parser = argparse.ArgumentParser(prog="python -m bench accuracy", description=accuracy.__doc__)
    parser.add_argument("--models", nargs="+", choices=accuracy.MODELS, default=accuracy.MODELS)
    parser.add_argument("--device", help="the default is reference for FP16, and cpu for 8 bits")
    parser.add_argument("--threads", type=int, default=core_count())
    parser.add_argument("--work", type=Path, default=Path("build/bench"), metavar="DIR", help="keeps data and exports")
    options = parser.parse_args(words)
    return accuracy.run(options.models, options.work / "accuracy", options.device, options.threads)


def run_products(words: list[str]) -> bool:
    from bench import products  # as above

    parser = argparse.ArgumentParser(prog="python -m bench products", description=products.__doc__)
    parser.add_argument("--device", default="auto", help="cuda[:N]; the default is the first GPU")
    device = _device(parser.parse_args(words).device)
    if not device.startswith("cuda"):
        parser.error("this needs a GPU")
    print(products.run(device))
    return True


def run_sweep(words: list[str]) -> bool:
    parser = argparse.ArgumentParser(prog="python -m bench sweep", description=sweep.__doc__)
    parser.add_argument("--device", default="auto", help="cpu or cuda[:N]; the default is a GPU where there is one")
    parser.add_argument("--models", nargs="+", default=["*"], metavar="PATTERN", help="such as 'swin*', or a library")
    parser.add_argument("--draw", type=_positive, metavar="N", help="take N of these models at random")
    parser.add_argument("--seed", type=int, default=0, help="for --draw")
    parser.add_argument("--list", action="store_true", help="print these models and their shapes, and run none")
    parser.add_argument(
        "--precision", nargs="+", choices=PRECISIONS, help="the default is both, or fp16 with --time on a GPU"
    )
    parser.add_argument(
        "--exporter", choices=EXPORTER_CHOICES, default="usual", help="'other' swaps each model's usual one"
    )
    parser.add_argument("--dynamic", action="store_true", help="make every image size and length dynamic")
    parser.add_argument(
        "--time",
        nargs="?",
        type=_positive,
        const=core_count(),
        metavar="THREADS",
        help="then time each beside ONNX Runtime on the CPU, or in FP16 beside PyTorch on a GPU; keeps exports",
    )
    parser.add_argument("--redo", action="store_true", help="examine again what was not right")
    parser.add_argument("--fresh", action="store_true", help="examine again whatever the result was")
    parser.add_argument("--jobs", type=_positive, default=core_count(), help="models at a time")
    parser.add_argument("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no model after this")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for any one phase of a model")
    parser.add_argument(
        "--work", type=Path, default=Path("build/bench"), metavar="DIR", help="keeps results and failed exports"
    )
    options = parser.parse_args(words)
    try:
        entries = driver.select(catalogue.ENTRIES, options.models, options.draw, options.seed)
    except ValueError as error:
        parser.error(str(error))
    variant = Variant(options.exporter, options.dynamic)
    if options.list:
        for entry in entries:
            shapes = " and ".join(map(label, variant.entries(entry)[0].shapes()))
            print(f"{entry.name:32} {entry.library:12} {entry.maker:46} {shapes}")
        return True
    device = _device(options.device)
    precisions = options.precision or (["fp16"] if options.time and device.startswith("cuda") else PRECISIONS)
    settings = driver.Settings(
        work=options.work / "sweep" / (device.partition(":")[0] + variant.suffix()),
        device=device,
        precisions=[precision for precision in PRECISIONS if precision in precisions],
        jobs=options.jobs,
        timeout=options.timeout,
        budget=options.budget,
        redo=options.redo,
        fresh=options.fresh,
        variant=variant,
        timing_threads=options.time,
    )
    return driver.run(entries, settings)


def main(words: list[str]) -> int:
    # A run that is told to stop still reports what it has.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    commands = {
        "accuracy": run_accuracy,
        "check": run_check,
        "chart": run_chart,
        "products": run_products,
        "runtime": run_runtime,
        "sweep": run_sweep,
    }
    command = commands.get(words[0]) if words else None
    return 0 if (command(words[1:]) if command else run_benchmark(words)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
