"""The GPU at hand, standing in for other generations: their kernels, at awkward sizes."""

import numpy as np
import pytest

import propfan
from support import decoders, oracle, parse_model, random_array, relative_error
from support.generations import multiplies, stand_in_for
from support.kernel_cases import COMMON_CASES, MMA_CASES, build_case, convs

pytestmark = pytest.mark.gpu

GENERATIONS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_120"]
BOUNDS = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 3e-3, "bf16": 2e-2, "int8": 1e-2, "fp8": 4e-2}
# Beyond Turing, only these depend on what a generation can do.
OWN_CASES = MMA_CASES + [case for case in COMMON_CASES if case[0].startswith(("flash", "streaming", "recurrence grid"))]
CASES = [
    (name, case)
    for name in GENERATIONS
    for case in (MMA_CASES + COMMON_CASES if name == "sm_75" else OWN_CASES)
    if multiplies(name, case[1])
]


@pytest.mark.parametrize(("generation", "case"), CASES, ids=[f"{name} {case[0]} {case[1]}" for name, case in CASES])
def test_each_kernel_agrees_with_the_cpu(generation, case, monkeypatch):
    stand_in_for(generation, monkeypatch)
    engine, inputs = build_case(case, monkeypatch)
    expected = engine.clone("cpu").run(inputs)
    first, *others = (engine.run(inputs) for _ in range(3))
    for name, array in first.items():
        assert relative_error(array, expected[name]) < BOUNDS[case[1]]
        for other in others:
            np.testing.assert_array_equal(other[name], array)


@pytest.mark.parametrize("generation", ["sm_75", "sm_86"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 8, 1), (65, 40, 72), (129, 4104, 136), (3001, 2056, 520)])
def test_any_depth_and_split(generation, rows, depth, columns, monkeypatch):
    """Depths shorter than the ring, and shares of unequal length. A split leaves its counters ready for other sizes."""
    stand_in_for(generation, monkeypatch)
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", "mma")
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")
    graph = f"g (float[n, {depth}] x) => (float[n, {columns}] y) {{ p = MatMul(x, w)  y = Add(p, bias) }}"
    model = parse_model(
        graph, {"w": random_array(depth, columns) / np.float32(depth**0.5), "bias": random_array(columns)}
    )
    engine = propfan.build(model, device="cuda", precision="fp16", dims={"n": (1, rows, rows)})
    for count in (rows, 1, rows // 2 + 1, rows):
        inputs = {"x": random_array(count, depth)}
        assert relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < BOUNDS["fp16"]


@pytest.mark.parametrize("generation", ["sm_80", "sm_120"])
@pytest.mark.parametrize(("tile", "filters"), [("128x32", 24), ("256x32", 24), ("256x64", 56)])
def test_windows_that_pass_through_l1(generation, tile, filters, monkeypatch):
    stand_in_for(generation, monkeypatch)
    case = (f"mma {tile} through L1", "fp16", lambda: convs((4, 8, 105, 211), filters))
    engine, inputs = build_case(case, monkeypatch)
    for x in (inputs["x"], -inputs["x"]):
        assert relative_error(engine.run({"x": x})["y"], engine.clone("cpu").run({"x": x})["y"]) < BOUNDS["fp16"]


@pytest.mark.parametrize("generation", ["sm_75", "sm_86"])
def test_steps_of_a_decoder(generation, monkeypatch):
    """Their kernels are compiled at the first step, so no dry run meets them."""
    stand_in_for(generation, monkeypatch)
    model = decoders.group_query()
    gpu = propfan.build(model, device="cuda", precision="fp16", tuning="never").make_context()
    cpu = propfan.build(model, device="cpu").make_context()
    for context in (gpu, cpu):
        context.carry_cache()
    for inputs in decoders.conversation([9, 1, 3, 1]):
        kinds = [time.layer.kind for time in gpu.profile(inputs, runs=1)]
        assert relative_error(gpu.run(inputs)["logits"], cpu.run(inputs)["logits"]) < 1e-2
    assert "CachedAttention" in kinds


def two_matmuls():
    body = "p = MatMul(x, w)  b = Add(p, bias)  r = Relu(b)  q = MatMul(r, v)  y = LeakyRelu(q)"
    constants = {"w": random_array(80, 112) / 9, "bias": random_array(112), "v": random_array(112, 48)}
    model = parse_model(f"g (float[n, 35, 80] x) => (float[n, 35, 48] y) {{ {body} }}", constants)
    return model, {"x": random_array(3, 35, 80)}


@pytest.mark.parametrize(
    ("library", "precision", "make"),
    [
        ("cublaslt", "int8", two_matmuls),
        ("cublaslt", "fp8", two_matmuls),
        ("cudnn", "int8", lambda: convs((3, 80, 13, 11), 112)),
    ],
)
def test_libraries_multiply_8_bits(library, precision, make, monkeypatch):
    stand_in_for("sm_89", monkeypatch)
    engine, inputs = build_case((library, precision, make), monkeypatch)
    products = [layer for layer in engine.layers if layer.kind in ("Conv", "MatMul")]
    assert [layer.tactic.split()[0] for layer in products] == [library] * 2
    assert all({"int8": "in int8", "fp8": "in float8"}[precision] in layer.detail for layer in products)
    for x in (inputs["x"], inputs["x"][:1]):
        expected = engine.clone("reference").run({"x": x})["y"]
        assert relative_error(engine.run({"x": x})["y"], expected) < BOUNDS[precision]
