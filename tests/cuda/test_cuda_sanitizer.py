"""Runs each form of each hand-written GPU kernel once under compute-sanitizer, with no tuning, which would be slow."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import propfan
from support import parse_model, random_array
from support.recurrent import recurrent_layer

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

RUN = "import numpy, propfan; propfan.load('engine', device='cuda', tuning='never').run(dict(numpy.load('inputs.npz')))"


def product(rows, depth, columns):
    graph = f"""g (float[n, {depth}] x, float[n, {columns}] r) => (float[n, {columns}] y) {{
      p = MatMul(x, w)  b = Add(p, bias)  s = Add(b, r)  y = Relu(s)
    }}"""
    model = parse_model(graph, {"w": random_array(depth, columns), "bias": random_array(columns)})
    return model, {"x": random_array(rows, depth), "r": random_array(rows, columns)}


def convs(shape, filters, group=1):
    graph = f"""g (float[n, {shape[1]}, h, w] x) => (float[n, {filters}, a, b] y) {{
      c = Conv<pads = [1, 0, 2, 1], strides = [1, 2], group = {group}>(x, first)  r = Relu(c)  y = Conv(r, second)
    }}"""
    weights = {"first": random_array(filters, shape[1] // group, 3, 3), "second": random_array(filters, filters, 1, 1)}
    return parse_model(graph, weights), {"x": random_array(*shape)}


def attention(batch, length, depth, causal=0):
    port = f"float[n, 4, s, {depth}]"
    graph = f"g ({port} x) => ({port} y) {{ y = Attention<is_causal = {causal}>(x, x, x) }}"
    return parse_model(graph, opset=23), {"x": random_array(batch, 4, length, depth)}


def gate():
    graph = """g (float[n, 72] x, float[n, 96] r) => (float[n, 96] y) {
      p = MatMul(x, w)  a, b = Split<axis = 1, num_outputs = 2>(p)  s = Sigmoid(a)  m = Mul(s, b)  y = Add(m, r)
    }"""
    return parse_model(graph, {"w": random_array(72, 192)}), {"x": random_array(131, 72), "r": random_array(131, 96)}


def volume():
    graph = "g (float[n, 16, d, h, w] x) => (float[n, 30, d, h, w] y) { y = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, k) }"
    return parse_model(graph, {"k": random_array(30, 16, 3, 3, 3)}), {"x": random_array(1, 16, 9, 41, 43)}


def masked_attention(batch, length, depth):
    port = f"float[n, 4, s, {depth}]"
    graph = f"g ({port} x, bool[s, s] seen) => ({port} y) {{ y = Attention(x, x, x, seen) }}"
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-90, dtype=bool)
    seen[200, 150] = False
    return parse_model(graph, opset=23), {"x": random_array(batch, 4, length, depth), "seen": seen}


def sorts():
    graph = """g (float[a, b] x, int64[a, b] i) => (float[a, 5] top, int64[a, 5] at, float[a, b] y) {
      top, at = TopK(x, five)  sums = CumSum(x, one)  y = ScatterElements<axis = 1, reduction = "add">(x, i, sums)
    }"""
    inputs = {"x": random_array(3, 2049), "i": np.arange(3 * 2049).reshape(3, -1) % 77}
    return parse_model(graph, {"one": np.int64(1), "five": np.array([5])}), inputs


def group_norm(side, groups):
    graph = f"""g (float[n, h, w, 40] x) => (float[n, h, w, 40] y) {{
      a = Transpose<perm = [0, 3, 1, 2]>(x)  b = GroupNormalization<num_groups = {groups}>(a, gain, gain)
      y = Transpose<perm = [0, 2, 3, 1]>(b)
    }}"""
    return parse_model(graph, {"gain": random_array(40)}), {"x": random_array(2, side, side, 40)}


def transpose():
    graph = "g (float[n, 70, t] x) => (float[n, t, 70] y) { y = Transpose<perm = [0, 2, 1]>(x) }"
    return parse_model(graph), {"x": random_array(3, 70, 131)}


def recurrent(op_type, hidden, batch):
    model, sample = recurrent_layer(op_type, hidden, direction="bidirectional")
    return model, sample(5, batch)


CASES = [
    ("hopper 64x64 blocks=2 split=4", "fp16", lambda: product(77, 1096, 200)),
    ("hopper 64x96 blocks=2", "tf32", lambda: product(130, 72, 187)),
    ("hopper 128x128 alternating blocks=1 paired", "fp16", lambda: product(17003, 264, 120)),
    ("hopper 128x64 blocks=2 holding", "fp16", lambda: product(68003, 40, 56)),
    ("hopper 128x256 blocks=1", "bf16", lambda: product(5701, 72, 248)),
    ("hopper 64x64", "fp16", lambda: convs((3, 72, 13, 11), 56)),
    ("hopper 64x64", "int8", lambda: convs((3, 80, 13, 11), 112)),
    ("hopper 128x128", "fp8", lambda: convs((3, 16, 57, 71), 112)),
    ("hopper 64x64", "fp16", gate),
    ("hopper 256x32 halo", "fp16", volume),
    ("hopper 128x128 blocks=1 split=8", "fp16", lambda: product(1101, 4104, 120)),
    ("exact 64x64 split", "fp32", lambda: product(131, 301, 67)),
    ("exact few", "fp32", lambda: product(11, 900, 301)),
    ("exact 128x64", "fp32", lambda: convs((3, 20, 23, 19), 68)),
    ("depthwise", "fp16", lambda: convs((3, 40, 13, 11), 40, group=40)),
    ("hopper 64 queries by 64 keys persistent", "fp16", lambda: attention(51, 77, 32)),
    ("hopper 128 queries by 64 keys split=2", "fp16", lambda: attention(1, 197, 64, causal=1)),
    ("hopper 128 queries by 128 keys persistent", "fp16", lambda: masked_attention(17, 301, 72)),
    ("hopper 128 queries by 80 keys", "fp16", lambda: masked_attention(1, 301, 200)),
    ("flash", "fp16", lambda: masked_attention(1, 301, 40)),
    ("flash", "fp16", lambda: attention(2, 77, 40, causal=1)),
    ("exact 64 queries", "fp32", lambda: attention(2, 77, 20)),
    ("bitonic sort", "fp32", sorts),
    ("generated group_norm", "fp32", lambda: group_norm(13, 4)),
    ("generated norm_moments", "fp32", lambda: group_norm(171, 40)),
    ("generated tiles", "fp32", transpose),
    ("recurrence block", "fp32", lambda: recurrent("GRU", 45, 3)),
    ("recurrence cluster", "fp16", lambda: recurrent("LSTM", 150, 131)),
    ("recurrence cluster", "fp32", lambda: recurrent("GRU", 70, 3)),
    ("recurrence grid", "fp16", lambda: recurrent("GRU", 150, 11)),
    ("recurrence stepwise", "fp16", lambda: recurrent("GRU", 152, 11)),
]


@pytest.mark.parametrize(("tactic", "precision", "make"), CASES, ids=[f"{case[0]} {case[1]}" for case in CASES])
def test_no_stray_access_and_no_race(tactic, precision, make, tmp_path, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    model, inputs = make()
    samples = [inputs] if precision in ("int8", "fp8") else ()
    shapes = {name: array.shape for name, array in inputs.items()}
    portable = propfan.build(model, device="none", precision=precision, samples=samples, shapes=shapes)
    engine = propfan.load(portable.to_bytes(), device="cuda", tuning="never")
    assert any(layer.tactic.startswith(tactic) for layer in engine.layers)
    engine.save(tmp_path / "engine")
    np.savez(tmp_path / "inputs", **inputs)
    for tool in ("memcheck", "racecheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, "-c", RUN]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0 and "SUMMARY: 0 " in result.stdout, result.stdout[:3000] + result.stderr
