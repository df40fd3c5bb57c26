"""The CPU back end as a whole: tuning, threads, and errors found while it runs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import assert_close, make_model, node, node_model, oracle, random_array

pytestmark = pytest.mark.parametrize("device", ["cpu"])


def convolution():
    """A model with several tactics, and its inputs."""
    inputs = {"x": random_array(1, 32, 24, 24)}
    return node_model("Conv", inputs, constants={"w": random_array(32, 32, 3, 3) / 17}, pads=[1] * 4), inputs


def test_an_engine_carries_its_tuning_to_any_number_of_threads(device):
    model, inputs = convolution()
    built = propfan.build(model, device=device, cache=False, threads=1)
    loaded = propfan.load(built.to_bytes(), device=device, cache=False, threads=3, tuning="fail")
    assert_close(built.run(inputs), oracle(model, inputs), atol=1e-4)
    assert_close(loaded.run(inputs), built.run(inputs), rtol=0, atol=0)


def test_missing_tuning_is_an_error_until_the_cache_has_it(device, cache_dir):
    model, _ = convolution()
    portable = propfan.build(model, device="none").to_bytes()
    propfan.load(portable, device=device, tuning="never")
    with pytest.raises(propfan.Error, match="no tuning of Conv"):
        propfan.load(portable, device=device, tuning="fail")
    tuned = propfan.load(portable, device=device)
    assert propfan.load(portable, device=device, tuning="fail").layers == tuned.layers


def test_many_contexts_give_the_same_bits(device):
    model, inputs = convolution()
    engine = propfan.build(model, device=device, threads=4)
    expected = engine.run(inputs)
    with ThreadPoolExecutor(4) as callers:
        for actual in callers.map(lambda _: engine.run(inputs), range(100)):
            assert_close(actual, expected, rtol=0, atol=0)


def test_one_allowed_cpu_means_one_thread(device):
    code = "import os, propfan; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(propfan.devices()[0])"
    assert ", 1 threads" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def test_an_unknown_instruction_set_is_refused(device, monkeypatch):
    monkeypatch.setenv("PROPFAN_CPU_ISA", "avx9")
    with pytest.raises(propfan.Error, match="'avx9'; set it to baseline, avx2, avxvnni or avx512"):
        propfan.build(convolution()[0], device=device)


def test_a_bad_index_on_any_thread_is_reported_and_the_next_run_works(device):
    table, indices = random_array(10, 64), random_array(5000, dtype=np.int64)
    engine = propfan.build(node_model("Gather", {"x": table, "i": indices}), device=device, threads=3)
    with pytest.raises(propfan.Error, match="index 10 is out of range") as caught:
        engine.run({"x": table, "i": np.append(indices[1:], 10)})
    assert caught.value.code == "invalid_input"
    assert_close(engine.run({"x": table, "i": indices})["y"], table[indices])


def test_mask_arithmetic_stays_in_one_kernel(device):
    nodes = [
        node("Equal", "ids zero", "padding"),
        node("Not", "padding", "real"),
        node("And", "real keep", "both"),
        node("Cast", "both", "count", to=7),
        node("Mul", "count ids", "y"),
    ]
    inputs = {"ids": random_array(3, 700, dtype=np.int64), "keep": random_array(700, dtype=np.bool_)}
    model = make_model(nodes, inputs, ["y"], {"zero": np.int64(0)})
    engine = propfan.build(model, device=device)
    assert [(layer.tactic, layer.on_host) for layer in engine.layers] == [("blocks", False)]
    assert_close(engine.run(inputs), oracle(model, inputs))
