"""The benchmarks' timing on a GPU, with the CPU standing in for it."""

import functools
import json
import math
import multiprocessing
import os
import re
import signal
import time

import numpy as np
import pytest

import propfan
from bench import gpu, suite
from bench.runtime.common import Setup
from bench.runtime.ranges import ranges_job
from bench.suite import COMPILED, COMPILED_PLAIN, EAGER, EAGER_GRAPH, PROPFAN, Timing
from bench.sweep import driver, entries, gpu_timing
from bench.sweep.entries import Entry
from bench.sweep.pool import Task
from bench.sweep.variants import Variant
from bench.sweep.verdicts import REFUSED, RIGHT, Outcome
from bench.workspace import Workspace
from support import ROOT


def test_each_suite_is_a_group():
    cases = suite.select({"core": ["bert:1x8", "vit:1"], "wide": ["sam:1"]}, ["*", "vit:1@tf32", "vit:3"], "fp16")
    groups = ["core, FP16", "core, FP16", "wide, FP16", "core, TF32", "outside the suite, FP16"]
    assert [case.group for case in cases] == groups


def test_a_range_is_compared_at_each_size(tmp_path):
    rows = list(ranges_job(Setup(Workspace(ROOT / "tests/data"), "cpu", True, tmp_path), "bert"))
    _, build, *sizes, worst = rows
    assert "up to 16x96" in build.subject
    assert len(sizes) == 17  # some of the twenty are equal once they are scaled down
    assert float(worst.result.split()[0]) == max(float(row.result.split()[0]) for row in sizes)


def act(task, threads, compiles):
    """A timing job that does what its model's name says."""
    name = task.entry.name
    if name == "dies_compiling" and compiles:
        os.kill(os.getpid(), signal.SIGKILL)
    yield None
    yield Timing(PROPFAN, problem="wrong") if name == "wrong" else Timing(PROPFAN, 1.0)
    layer = propfan.Layer("MatMul", "with a bias", "tiled", (), False)
    yield {"build_seconds": 3.0, "profile": [propfan.LayerTime(layer, 0.5, 1, 64, 128)]}
    yield Timing(EAGER, 8.0)
    if compiles:
        yield Timing(COMPILED, 2.0)
    if name == "spoilt":
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_model_keeps_its_row_whatever_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", lambda _: "a GPU")
    monkeypatch.setattr(gpu_timing, "MOST_AT_ONCE", 3)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    names = ["unexported", "dies_compiling", "spoilt", "wrong"]
    tasks = [Task(Entry(name, "timm", name, ()), ("fp16",), "cuda", tmp_path, Variant()) for name in names]
    assert not gpu_timing.GpuTiming(tasks, 1, 60, f"{__name__}:act").run(names[1:], tmp_path / "times.json", math.inf)
    text = capsys.readouterr().out
    assert "| 8.000 | eager (not compiled) | 1.000 | 8.00 | 3.0 | MatMul (tiled) 100% |" in text
    assert re.search(r"\| spoilt \| \d \| 2.000 \| compiled \+ graph \| 1.000 \| 2.00 \|", text)
    assert re.search(r"\| wrong .* \| failed \|", text)
    assert re.search("Not timed.*: unexported\n", text)
    assert "Geometric mean of 2 of 4 on a GPU: 4.00; the worst is spoilt with 2.00" in text
    models = json.loads((tmp_path / "times.json").read_text())["models"]
    assert [model["model"] for model in models] == names[1:]
    assert [(layer["tactic"], layer["ms"], layer["operations"]) for layer in models[0]["layers"]] == [
        ("tiled", 0.5, 128)
    ]


def examine(task):
    yield Outcome(task.entry.name)


def test_a_sweep_on_a_gpu_times_the_models_that_are_right(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpu, "hardware", lambda _: "a GPU")
    monkeypatch.setattr(driver, "GpuTiming", functools.partial(gpu_timing.GpuTiming, job=f"{__name__}:act"))
    monkeypatch.setattr(driver, "WORKER_ENVIRONMENT", {})
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    models = [Entry(name, "timm", name, ()) for name in (RIGHT, REFUSED)]
    settings = driver.Settings(tmp_path, "cuda", precisions=["fp16"], timing_threads=1)
    assert driver.run(models, settings, f"{__name__}:examine", multiprocessing.get_context("spawn"))
    assert "Geometric mean of 1 of 2" in capsys.readouterr().out
    assert json.loads((tmp_path / "timings.json").read_text())["summary"]["worst_case"] == RIGHT


@pytest.fixture
def torch(monkeypatch):
    """PyTorch, with all that needs a GPU or a compiler replaced."""
    torch = pytest.importorskip("torch")
    from bench import gpu_jobs

    def time_runs(run, count):
        start = time.perf_counter()
        outputs = run()
        return (time.perf_counter() - start) * 1000, outputs

    replacements = {
        "enter_device": lambda _: None,
        "configure_pytorch": lambda _: None,
        "current_stream": lambda: 0,
        "as_graph": lambda run: run,
        "time_runs": time_runs,
        "WARMUPS": 1,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(gpu_jobs, name, replacement)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda model, dynamic: model)
    return torch


@pytest.fixture
def compare(torch, tmp_path, monkeypatch):
    """Exports a small model with awkward outputs, and returns the timings and the other figures of its job."""
    from bench.sweep import exporting, gpu_job, networks

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.filter = torch.nn.Conv2d(3, 4, 3)
            self.table = torch.nn.Parameter(torch.randn(5, 2))

        def forward(self, image):
            rows = self.filter(image).view(image.shape[0], -1)  # which channels-last does not allow
            chosen = image[image > 1]
            return {"rows": rows, "best": rows.topk(3).values, "chosen": chosen, "table": self.table.t()}

    entry = Entry("small", "torchvision", "small", (entries.signal("image", 3, 8, 8),), ranked=("best",))
    network = networks.Network(entry, Model()).eval().requires_grad_(False)
    monkeypatch.setattr(networks, "create", lambda _: network)
    task = Task(entry, ("fp16",), "cpu", tmp_path, Variant())
    task.folder.mkdir(parents=True)

    def run(change_after_export=lambda model: None):
        names = ["out.rows", "out.best", "out.chosen", "out.table"]
        exporting.export(network, entry.inputs, {"batch": 2}, names, "torchscript", task.path)
        change_after_export(network.model)
        items = list(gpu_job.compare(task, 1, compiles=True))
        figures = {key: value for item in items if isinstance(item, dict) for key, value in item.items()}
        return {item.contender: item for item in items if isinstance(item, Timing)}, figures

    return run


def timed(timings):
    return [name for name, timing in timings.items() if timing.milliseconds]


def test_all_contenders_are_timed_with_the_graphs_last(compare):
    timings, figures = compare()
    assert timed(timings) == [PROPFAN, EAGER, COMPILED_PLAIN, COMPILED, EAGER_GRAPH]
    assert "view" in timings["PyTorch, channels-last"].problem
    assert figures["build_seconds"] > 0 and figures["profile"] and not figures["compile_problem"]


def test_the_eager_peers_outlive_a_failed_compilation(compare, torch, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, dynamic: lambda *inputs: np.zeros(-1))
    timings, figures = compare()
    assert timed(timings) == [PROPFAN, EAGER, EAGER_GRAPH]
    assert figures["compile_problem"].startswith("ValueError")


def test_one_wrong_output_costs_a_contender_its_time(compare):
    timings, _ = compare(lambda model: model.table.mul_(1.1))
    assert PROPFAN not in timed(timings)
    assert re.search("table at . is beyond", timings[PROPFAN].problem)
