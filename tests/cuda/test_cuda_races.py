"""No kernel reads what the one before it is still writing. In the race mode such a read would find NaN in every run."""

import numpy as np
import pytest

import propfan
from random_graphs import check_seed
from support import parse_model, random_array, relative_error
from support.generations import OWN_PRODUCT, has_tactic

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def race_mode(monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_RACE", "1")


@pytest.fixture(
    params=[(OWN_PRODUCT, "fp16"), (OWN_PRODUCT, "tf32"), ("exact", "fp32"), ("cublaslt", "fp16")], ids="-".join
)
def check_runs(request, monkeypatch):
    """The first run launches plainly, and the others replay a graph."""
    tactic, precision = request.param
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)

    def check(model, shapes, expected):
        engine = propfan.build(model, device="cuda", precision=precision, tuning="never")
        if not all(has_tactic(layer, tactic) for layer in engine.layers if layer.kind == "MatMul"):
            pytest.skip(f"this GPU has no tactic {tactic}")
        for _ in range(4):
            inputs = {name: random_array(*shape) for name, shape in shapes.items()}
            assert relative_error(engine.run(inputs)["y"], expected(**inputs)) < 3e-3

    return check


def test_a_computed_bias(check_runs):
    graph = """g (float[256, 512] x, float[64, 512] t) => (float[256, 512] y) {
      h = Relu(x)  u = MatMul(t, w)  b = ReduceMax(u, zero)  p = MatMul(h, w)  q = Add(p, b)  y = MatMul(q, w)
    }"""
    w = random_array(512, 512) / 23
    model = parse_model(graph, {"w": w, "zero": [0]})
    check_runs(model, {"x": (256, 512), "t": (64, 512)}, lambda x, t: (np.maximum(x, 0) @ w + (t @ w).max(0)) @ w)


def test_a_residual_of_one_row(check_runs):
    graph = """g (float[1, 2048] a, float[1, 2048] b) => (float[1, 1024] y) {
      p = MatMul(a, u)  q = MatMul(b, v)  y = Add(p, q)
    }"""
    u, v = random_array(2048, 1024) / 45, random_array(2048, 1024) / 45
    check_runs(parse_model(graph, {"u": u, "v": v}), {"a": (1, 2048), "b": (1, 2048)}, lambda a, b: a @ u + b @ v)


@pytest.mark.parametrize("first", range(60, 100, 10))
def test_random_graphs(first):
    for seed in range(first, first + 10):
        check_seed(seed, ["cuda"], ["fp16"], largest=10_000_000)
