"""A GPU engine is tuned for several sizes of its range, on one copy of its weights."""

import re

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.generations import OWN_PRODUCT, has_tactic

pytestmark = pytest.mark.gpu

WIDTH = 1024


def layer():
    graph = f"g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ p = MatMul(x, w)  y = LayerNormalization(p, gain) }}"
    return parse_model(graph, {"w": random_array(WIDTH, WIDTH) / 32, "gain": random_array(WIDTH)})


def choices_in(cache):
    return [value for value in cache.values() if re.match(rb"[\d.]+\t", value)]


def test_each_size_of_the_range_is_right(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")
    model, narrow, wide = layer(), {}, {}
    propfan.build(model, device="cuda", precision="fp16", dims={"n": 700}, cache=narrow)
    engine = propfan.build(model, device="cuda", precision="fp16", dims={"n": (1, 700, 9000)}, cache=wide)
    assert len(choices_in(wide)) >= 5 * len(choices_in(narrow)) > 0
    for rows in (0, 1, 2, 9, 50, 333, 700, 2500, 9000, 20001):
        inputs = {"x": random_array(rows, WIDTH)}
        y = engine.run(inputs)["y"]
        assert y.shape == (rows, WIDTH)
        assert rows == 0 or relative_error(y, oracle(model, inputs)["y"]) < 2e-3


def test_a_range_that_runs_have_widened_loads_with_the_same_tactics():
    engine = propfan.build(layer(), device="cuda", precision="fp16", dims={"n": (30, 100, 100)}, cache=False)
    samples = [{"x": random_array(rows, WIDTH)} for rows in (1, 40, 3000)]
    results = [engine.run(sample)["y"] for sample in samples]
    loaded = propfan.load(engine.to_bytes(), device="cuda", tuning="fail", cache=False)
    for sample, result in zip(samples, results, strict=True):
        np.testing.assert_array_equal(loaded.run(sample)["y"], result)


def test_sizes_between_the_tuned_ones_keep_their_bits_when_loaded(monkeypatch):
    """There the choice follows from stored times."""
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", OWN_PRODUCT)
    model = layer()
    engine = propfan.build(model, device="cuda", precision="fp16", dims={"n": (1, 4000, 4000)}, cache=False)
    loaded = propfan.load(engine.to_bytes(), device="cuda", tuning="fail", cache=False)
    for rows in np.geomspace(3, 3900, 25).astype(int):
        inputs = {"x": random_array(rows, WIDTH)}
        y = engine.run(inputs)["y"]
        assert relative_error(y, oracle(model, inputs)["y"]) < 2e-3
        np.testing.assert_array_equal(loaded.run(inputs)["y"], y)


def test_profiles_share_their_packed_weights(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", OWN_PRODUCT)
    profiles = [{"dims": {"n": (1, rows, rows)}} for rows in (4, 200, 5000)]
    before = torch.cuda.memory_allocated()
    engine = propfan.build(
        layer(),
        device="cuda",
        precision="fp16",
        profiles=profiles,
        allocator=lambda size, device: torch.empty(size, dtype=torch.uint8, device=device),
    )
    weight_bytes = 2 * WIDTH * WIDTH
    assert weight_bytes <= torch.cuda.memory_allocated() - before < 1.1 * weight_bytes
    assert has_tactic(engine.layers[1], OWN_PRODUCT)


def test_loops_that_win_for_one_pixel_do_not_serve_a_large_image(monkeypatch, capfd):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", "generated|cudnn")
    model = parse_model(
        "g (float[1, 16, h, w] x) => (float[1, 16, h, w] y) { y = Conv(x, k) }", {"k": random_array(16, 16, 1, 1)}
    )
    engine = propfan.build(model, device="cuda", dims={"h": 1, "w": 1}, cache=False)
    inputs = {"x": random_array(1, 16, 800, 800)}
    assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 1e-5
    assert "plain loops" not in capfd.readouterr().err
