"""What a worker does with one model: construct, compute the reference, export, and for each precision build and run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import propfan
from bench.inputs import Arrays
from bench.sweep import networks
from bench.sweep.exporting import export, gpu_hidden
from bench.sweep.kernel_cache import KernelCache
from bench.sweep.pool import Step, Task
from bench.sweep.references import References
from bench.sweep.verdicts import CRASHED, NOT_EXPORTED, REFUSED, WRONG, Outcome, judge, outcome_of
from bench.workers import describe


def _export(network: networks.Network, references: References, path: Path) -> Iterator[Step]:
    entry = network.entry
    sizes = entry.shapes()[0] | {"batch": 2}
    first, second = ("dynamo", "torchscript") if entry.dynamo else ("torchscript", "dynamo")
    yield Step("export", NOT_EXPORTED, first)
    try:
        export(network, entry.inputs, sizes, references.output_names, first, path)
        return
    except Exception as error:
        describe(error)
    yield Step("export", NOT_EXPORTED, second)
    export(network, entry.inputs, sizes, references.output_names, second, path)


def _build(task: Task, path: Path, precision: str) -> propfan.Engine:
    return propfan.build(
        path,
        device=task.device,
        precision=precision,
        dims=task.entry.shapes()[0],
        tuning="if_needed" if task.entry.tuned else "never",
        threads=1,
        # An untimed build would take the tactics that another has timed, and so depend on the order of the models.
        cache=KernelCache(task.work / "cache" / ("timed" if task.entry.tuned else "untimed")),
    )


def _run(engine: propfan.Engine, names: list[str], inputs: Arrays) -> Arrays:
    # An exporter drops an input that nothing reads.
    outputs = engine.run({port.name: inputs[port.name] for port in engine.inputs})
    return dict(zip(names, outputs.values(), strict=True))


def _check(task: Task, path: Path, precision: str, references: References) -> Iterator[Step | Outcome]:
    try:
        yield Step("build", CRASHED)
        engine = _build(task, path, precision)
        yield Step("run", CRASHED)
        actual = references.collect(functools.partial(_run, engine, references.output_names))
        del engine
    except propfan.Error as error:
        describe(error)
        outcome = outcome_of(error)
        if outcome.verdict == REFUSED:
            yield Step("judge", REFUSED)
            if references.onnx_runtime is None:
                # Both find fault with the file: its exporter has fixed a size or misspelt an operator.
                verdict = NOT_EXPORTED if error.code in ("invalid_model", "invalid_input") else REFUSED
                outcome = Outcome(verdict, f"{outcome.note}; ONNX Runtime cannot run the file either")
        yield outcome
        return
    # Only a result that is beyond the plain bound takes this phase into other libraries.
    yield Step("judge", WRONG)
    rounded_otherwise = functools.partial(references.rounded_otherwise, precision)
    yield judge(
        precision, actual, references.expected_in(precision), rounded_otherwise, lambda: references.onnx_runtime
    )


def examine(task: Task) -> Iterator[Step | Outcome]:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    path = task.folder / "model.onnx"
    yield Step("construct", NOT_EXPORTED)
    with gpu_hidden():
        network = networks.create(task.entry)
    yield Step("reference", NOT_EXPORTED)
    references = References(network, task.device, path)
    references.check_meaning()
    for shape, inputs in references.inputs.items():
        np.savez(task.folder / f"inputs.{shape}.npz", allow_pickle=False, **inputs)
    yield from _export(network, references, path)
    for precision in task.precisions:
        yield from _check(task, path, precision, references)
