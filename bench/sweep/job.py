"""What a worker does with one model: construct, compute the reference, export, and for each precision build and run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import torch

import propfan
from bench.cpu import named_sizes
from bench.inputs import Arrays
from bench.sweep import networks
from bench.sweep.entries import Entry
from bench.sweep.exporting import export, gpu_hidden
from bench.sweep.kernel_cache import KernelCache
from bench.sweep.pool import Step, Task
from bench.sweep.references import References
from bench.sweep.results import ImportTime
from bench.sweep.variants import with_dynamic_sizes
from bench.sweep.verdicts import CRASHED, NOT_EXPORTED, REFUSED, WRONG, Outcome, judge, outcome_of
from bench.workers import describe


def _references(network: networks.Network, entry: Entry, task: Task) -> References:
    references = References(network, entry, task.device, task.path)
    references.check_meaning()
    for shape, inputs in references.inputs.items():
        np.savez(task.folder / f"inputs.{shape}.npz", allow_pickle=False, **inputs)
    return references


def _export(network: networks.Network, task: Task) -> Generator[Step, None, References]:
    """Makes the first export of the task's variant that PyTorch can."""
    failure = None
    for entry in task.variant.entries(task.entry):
        references = None
        for exporter in task.variant.exporters(entry):
            try:
                yield Step("reference", NOT_EXPORTED)
                references = references or _references(network, entry, task)
                yield Step("export", NOT_EXPORTED, exporter)
                sizes = entry.shapes()[0] | {"batch": 2}
                export(network, entry.inputs, sizes, references.output_names, exporter, task.path)
                return references
            except Exception as error:
                describe(failure := error)
                if references is None:
                    break
    assert failure is not None
    raise failure


def _count_nodes(nodes: Iterable[onnx.NodeProto]) -> int:
    return sum(1 + sum(_count_nodes(attribute.g.node) for attribute in node.attribute) for node in nodes)


def _measure_import(path: Path) -> ImportTime:
    start = time.process_time()
    with contextlib.suppress(propfan.Error):  # the build reports it
        propfan.build(path, device="none", threads=1, cache=False)
    seconds = time.process_time() - start
    model = onnx.load(path)
    return ImportTime(sum(_count_nodes(part.node) for part in (model.graph, *model.functions)), round(seconds, 3))


def _build(task: Task, entry: Entry, precision: str) -> propfan.Engine:
    return propfan.build(
        task.path,
        device=task.device,
        precision=precision,
        dims=named_sizes(task.path, entry.shapes()[0]),
        tuning="if_needed" if task.entry.tuned else "never",
        threads=1,
        # An untimed build would take the tactics that another has timed, and so depend on the order of the models.
        cache=KernelCache(task.work / "cache" / ("timed" if task.entry.tuned else "untimed")),
    )


def _run(engine: propfan.Engine, names: list[str], inputs: Arrays) -> Arrays:
    # An exporter drops an input that nothing reads.
    outputs = engine.run({port.name: inputs[port.name] for port in engine.inputs})
    return dict(zip(names, outputs.values(), strict=True))


def _check(task: Task, precision: str, references: References) -> Generator[Step, None, Outcome]:
    try:
        yield Step("build", CRASHED, resized=references.entry.is_resized())
        engine = _build(task, references.entry, precision)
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
        return outcome
    # Only a result that is beyond the plain bound takes this phase into other libraries.
    yield Step("judge", WRONG)
    rounded_otherwise = functools.partial(references.rounded_otherwise, precision)
    return judge(
        precision, actual, references.expected_in(precision), rounded_otherwise, lambda: references.onnx_runtime
    )


def examine(task: Task) -> Iterator[Step | ImportTime | Outcome]:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    yield Step("construct", NOT_EXPORTED)
    with gpu_hidden():
        network = networks.create(task.entry)
    references = yield from _export(network, task)
    yield Step("import", CRASHED)
    yield _measure_import(task.path)
    for precision in task.precisions:
        outcome = yield from _check(task, precision, references)
        if outcome.verdict == NOT_EXPORTED and references.entry != task.variant.entries(task.entry)[-1]:
            # The exporter has fixed a size that it calls dynamic, so the file must run at that size alone.
            yield Step("reference", NOT_EXPORTED)
            references = _references(network, with_dynamic_sizes(task.entry, varied=False), task)
            outcome = yield from _check(task, precision, references)
        yield outcome
