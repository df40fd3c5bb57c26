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


def repeated_layers():
    blocks = " ".join(f"p{i} = MatMul(x{i}, w{i})  x{i + 1} = Tanh(p{i})" for i in range(6))
    graph = f"g (float[n, m, {WIDTH}] x0) => (float[n, m, {WIDTH}] x6) {{ {blocks} }}"
    return parse_model(graph, {f"w{i}": np.roll(random_array(WIDTH, WIDTH), i, 0) / 32 for i in range(6)})


def count_samples(cache):
    lines = [line for value in choices_in(cache) for line in value[:-8].splitlines()]  # without the checksum
    return sum(len(line.split(b"\t")[3].split()) // 3 for line in lines)


@pytest.mark.parametrize("has_typical_choices", [False, True])
def test_repeated_layers_are_timed_between_the_tuned_sizes(monkeypatch, has_typical_choices):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", OWN_PRODUCT)
    model, cache = repeated_layers(), {}
    if has_typical_choices:
        propfan.build(model, device="cuda", precision="fp16", dims={"n": 9, "m": 200}, cache=cache)
        assert count_samples(cache) == 0
    dims = {"n": (1, 9, 9), "m": (1, 200, 200)}
    engine = propfan.build(model, device="cuda", precision="fp16", dims=dims, cache=cache)
    assert count_samples(cache) > 0
    loaded = propfan.load(engine.to_bytes(), device="cuda", tuning="fail", cache=False)
    for size in [(1, 1), (1, 13), (1, 47), (1, 150), (2, 131), (3, 77), (3, 170), (5, 199), (8, 160), (9, 200)]:
        inputs = {"x0": random_array(*size, WIDTH)}
        y = engine.run(inputs)["x6"]
        assert relative_error(y, oracle(model, inputs)["x6"]) < 5e-3
        np.testing.assert_array_equal(loaded.run(inputs)["x6"], y)


def test_towers_that_reach_one_shape_at_different_sizes_load_with_their_tactics(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", OWN_PRODUCT)
    steps = [(tower, i) for tower in "ab" for i in range(4)]
    blocks = " ".join(f"p{t}{i} = MatMul({t}{i}, w{t}{i})  {t}{i + 1} = Tanh(p{t}{i})" for t, i in steps)
    graph = f"g (float[m, 256] a0, float[n, 256] b0) => (float[m, 256] a4, float[n, 256] b4) {{ {blocks} }}"
    model = parse_model(graph, {f"w{t}{i}": random_array(256, 256) / (16 + k) for k, (t, i) in enumerate(steps)})
    dims = {"m": (64, 576, 576), "n": (192, 576, 576)}
    engine = propfan.build(model, device="cuda", precision="fp16", dims=dims, cache=False)
    loaded = propfan.load(engine.to_bytes(), device="cuda", tuning="fail", cache=False)

    def tactics_of(one):
        lines = []
        propfan.set_logger(lambda _, line: lines.append(line), "debug")
        try:
            for rows in range(192, 576, 37):
                one.run({"a0": random_array(rows, 256), "b0": random_array(rows, 256)})
        finally:
            propfan.set_logger(None)
        return sorted(line for line in lines if "for a result of" in line)

    assert tactics_of(engine) == tactics_of(loaded) != []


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
