"""The parts of the sweep of architectures that need no PyTorch: verdicts, workers that fail, and resuming."""

import multiprocessing
import os
import re
import signal
import time
from collections import Counter

import numpy as np
import pytest

import propfan
from bench.sweep import catalogue, driver
from bench.sweep.entries import Entry, label
from bench.sweep.kernel_cache import KernelCache
from bench.sweep.pool import Step
from bench.sweep.results import ImportTime, Journal, Result, summary
from bench.sweep.variants import Variant
from bench.sweep.verdicts import CRASHED, NOT_EXPORTED, REFUSED, RIGHT, WRONG, Outcome, judge, outcome_of, sensitivity
from support import ROOT, parse_model, random_array

EXPECTED = {"small": np.linspace(1e-3, 2e-3, 12, dtype=np.float32), "large": np.linspace(1, 2, 99, dtype=np.float32)}


def off_by(error):
    """Only the small output is off, which one error over all outputs would hide."""
    return None if error is None else EXPECTED | {"small": EXPECTED["small"] * np.float32(1 + error)}


def never():
    raise AssertionError("a slow reference was computed for nothing")


@pytest.mark.parametrize(("precision", "error"), [("fp32", 5e-5), ("fp16", 5e-3)])
def test_a_close_result_needs_no_other_reference(precision, error):
    outcome = judge(precision, off_by(error), EXPECTED, never, never)
    assert (outcome.verdict, outcome.error) == (RIGHT, pytest.approx(error, rel=0.01))


@pytest.mark.parametrize(
    ("precision", "error", "noise", "onnx_runtime", "verdict", "note"),
    [
        ("fp32", 1e-3, 2e-4, 0, RIGHT, "own noise"),
        ("fp32", 1e-3, 1e-6, 0, WRONG, "agrees with PyTorch"),
        ("fp32", 0.5, 1e-6, 0.5, RIGHT, "the export differs"),
        ("fp32", 0.5, 1e-6, 0.2, WRONG, "differs from both"),
        ("fp32", 0.5, None, None, WRONG, "cannot run"),
        ("fp32", np.nan, 1e-6, 0, WRONG, "not finite"),
        ("fp16", 3e-2, 2e-2, 0, RIGHT, "own noise"),
        ("fp16", 5e-2, 2e-2, 0, WRONG, "small is beyond 4.0e-02"),
        ("fp16", 5e-2, np.inf, 0, WRONG, "small is beyond 1.0e-02"),
    ],
)
def test_a_distant_result_is_put_to_the_other_references(precision, error, noise, onnx_runtime, verdict, note):
    outcome = judge(precision, off_by(error), EXPECTED, lambda: off_by(noise), lambda: off_by(onnx_runtime))
    assert (outcome.verdict, outcome.overflow) == (verdict, False)
    assert note in outcome.note


def test_overflow_and_a_wrong_shape_are_named():
    assert str(judge("fp16", off_by(np.inf), EXPECTED, never, never)) == "wrong (overflow)"
    outcome = judge("fp32", EXPECTED | {"large": np.ones(1)}, EXPECTED, lambda: EXPECTED, lambda: EXPECTED)
    assert outcome.verdict == WRONG
    assert "large has the shape (1,), not (99,)" in outcome.note


def test_only_some_errors_are_refusals():
    verdicts = {code: outcome_of(propfan.Error(code, "")).verdict for code in ("unsupported", "device", "internal")}
    assert verdicts == {"unsupported": REFUSED, "device": CRASHED, "internal": CRASHED}


def test_outputs_that_ignore_the_input_are_not_sensitive():
    assert sensitivity({"same": np.tile(EXPECTED["large"], (2, 1)), "zero": np.zeros((2, 3))}, 2) == 0
    assert sensitivity({"y": np.array([[3.0, 0.0], [2.0, 0.0]])}, 2) == 0.5


def act(task):
    """A job that does what its model's name says, in FP32."""
    name = task.entry.name
    with (task.work / "started").open("a") as file:
        print(name, *task.precisions, file=file)
    yield Step("export", NOT_EXPORTED, "dynamo")
    if name == "unexportable":
        raise RuntimeError("no such operator")
    for precision in task.precisions:
        yield Step("run", CRASHED)
        behaviour = name if precision == "fp32" else RIGHT
        if behaviour == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if behaviour == "hanging":
            time.sleep(600)
        yield Outcome(behaviour)


@pytest.fixture
def sweep(tmp_path):
    """Runs `act` on models of the given names. Returns whether all went well, and what each process was asked for."""

    def run(*names, **settings):
        started = tmp_path / "started"
        started.write_text("")
        entries = [Entry(name, "timm", name, ()) for name in names]
        settings = driver.Settings(tmp_path, "cpu", jobs=2, **settings)
        is_good = driver.run(entries, settings, f"{__name__}:act", multiprocessing.get_context("spawn"))
        return is_good, sorted(started.read_text().splitlines())

    return run


def outcomes(folder, model):
    return list(Journal(folder / "results.jsonl").results[model].outcomes.values())


def test_a_crash_costs_one_precision_of_one_model(sweep, tmp_path, capsys):
    is_good, started = sweep("killed", CRASHED, RIGHT)
    assert not is_good
    assert started == ["crashed fp16", "crashed fp32 fp16", "killed fp16", "killed fp32 fp16", "right fp32 fp16"]
    assert outcomes(tmp_path, "killed") == [Outcome(CRASHED, "run: the process ended with SIGKILL"), Outcome(RIGHT)]
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["crashed", "killed"]
    assert "| fp32 | 1 | 0 | 0 | 2 | 0 |\n| fp16 | 3 | 0 | 0 | 0 | 0 |" in capsys.readouterr().out


def test_a_hang_is_a_crash(sweep, tmp_path):
    assert not sweep("hanging", precisions=["fp32"], timeout=5)[0]
    assert outcomes(tmp_path, "hanging") == [Outcome(CRASHED, "run: no answer in 5 s")]


def test_refusals_and_failed_exports_are_no_faults(sweep, tmp_path, capsys):
    assert sweep(REFUSED, "unexportable") == (True, ["refused fp32 fp16", "unexportable fp32 fp16"])
    assert outcomes(tmp_path, "unexportable") == [Outcome(NOT_EXPORTED, "export: RuntimeError: no such operator")] * 2
    assert "1 architectures" in capsys.readouterr().out
    assert sweep("unexportable") == (False, [])  # nothing was checked


def test_a_run_resumes(sweep, tmp_path):
    assert sweep(RIGHT, WRONG, budget=0) == (True, [])
    assert sweep(RIGHT, WRONG, precisions=["fp32"]) == (False, ["right fp32", "wrong fp32"])
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"model": "right", "expor')
    assert sweep(RIGHT, WRONG) == (False, ["right fp16", "wrong fp16"])
    assert sweep(RIGHT, WRONG) == (False, [])
    assert sweep(RIGHT, WRONG, redo=True) == (False, ["wrong fp32"])
    assert sweep(RIGHT, fresh=True) == (True, ["right fp32 fp16"])


def export_a_product(task):
    """A job that leaves what the real one does, or a file that is no model."""
    sizes = task.entry.shapes()[0]
    model = parse_model("g (float[batch, 8] x) => (y) { y = MatMul(x, w) }", {"w": random_array(8, 8)})
    task.path.write_bytes(b"" if task.entry.name == "empty" else model.SerializeToString())
    np.savez(task.folder / f"inputs.{label(sizes)}.npz", x=random_array(sizes["batch"], 8))
    yield Outcome(WRONG if task.entry.name == WRONG else RIGHT)


def test_right_models_are_timed_and_keep_their_exports(tmp_path, capsys):
    entries = [Entry(name, "timm", name, ()) for name in (RIGHT, WRONG, "empty")]
    settings = driver.Settings(tmp_path, "cpu", precisions=["fp32"], jobs=2, timing_threads=1)
    driver.run(entries, settings, f"{__name__}:export_a_product", multiprocessing.get_context("spawn"))
    table = capsys.readouterr().out.partition("longest layers")[2]
    assert re.search(r"\| right( \| [\d.]+){3} \| MatMul \(direct\) 100% \|", table)
    assert re.search(r"\| empty( \|){4} .*empty", table)
    assert WRONG not in table
    assert "Geometric mean of 1 " in table
    assert (tmp_path / "models" / RIGHT / "model.onnx").exists()


def test_models_are_chosen_by_pattern_and_by_seed():
    entries = catalogue.ENTRIES
    assert [entry.name for entry in driver.select(entries, ["sd_vae*"], None, 0)] == [
        "sd_vae_decoder",
        "sd_vae_encoder",
    ]
    drawn = [driver.select(entries, ["timm"], 5, seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert [entry.library for entry in drawn[0]] == ["timm"] * 5
    with pytest.raises(ValueError, match="no model matches 'nothing'"):
        driver.select(entries, ["bert", "nothing"], None, 0)


def test_the_catalogue_has_200_models_with_two_batches():
    assert max(Counter(entry.name for entry in catalogue.ENTRIES).values()) == 1
    assert len(catalogue.ENTRIES) >= 200
    for entry in catalogue.ENTRIES:
        first, second = entry.shapes()
        assert first["batch"] != second["batch"]
        assert {axis for port in entry.inputs for axis in port.axes().values()} == set(first), entry.name


def test_the_shared_cache_keeps_no_engine(tmp_path):
    model, everything, cache = ROOT / "tests/data/tiny_bert.dynamo.onnx", {}, KernelCache(tmp_path)
    for store in (everything, cache):
        propfan.build(model, device="cpu", tuning="never", cache=store)
    largest = max(everything, key=lambda key: len(everything[key]))
    assert set(cache) == set(everything) - {largest}
    assert dict(KernelCache(tmp_path)) == {key: everything[key] for key in cache}


def test_a_variant_swaps_the_exporter_and_frees_the_sizes():
    entries = {entry.name: entry for entry in catalogue.ENTRIES}
    swapped, traced = Variant("other", dynamic=True), Variant("torchscript", dynamic=True)
    assert (swapped.exporters(entries["bert"]), swapped.exporters(entries["llama"])) == (("dynamo",), ("torchscript",))
    assert Variant().entries(entries["alexnet"]) == (entries["alexnet"],)
    assert swapped.entries(entries["alexnet"])[1] == entries["alexnet"]
    varied, declared = traced.entries(entries["alexnet"])
    assert varied.axes == {"height": (224, 192), "width": (224, 256)}
    assert declared.inputs == varied.inputs and varied.is_resized() and not declared.is_resized()
    for entry in entries.values():
        freed = traced.entries(entry)[0]
        before, after = (
            [[each.shapes()[0].get(size, size) for size in port.shape] for port in each.inputs]
            for each in (entry, freed)
        )
        assert before == after, entry.name
        assert min(freed.shapes()[1].values()) > 0, entry.name


def test_the_slowest_import_is_judged_by_its_size(tmp_path):
    for name, nodes, seconds in [("large", 20_000, 8.0), ("slow", 100, 3.0)]:
        result = Result(name, "dynamo", {"fp32": Outcome(RIGHT)}, import_time=ImportTime(nodes, seconds))
        Journal(tmp_path / "results.jsonl").add(result)
    results = list(Journal(tmp_path / "results.jsonl").results.values())
    assert "slow, 100 nodes in 3.00 s" in summary(results, ["fp32"])
