"""A small model for each form of each hand-written GPU kernel.

A case is the start of a tactic's name, a precision, and a function that makes the model and its inputs.
"""

import numpy as np

import propfan
from support.fused_blocks import excitation, images, transformer
from support.models import parse_model, random_array
from support.recurrent import recurrent_layer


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


def quantised_block():
    """A depthwise Conv and a pointwise one, each rounded before its residual too."""
    rounded = "{0}_codes = QuantizeLinear({0}, step, zero)  {0}_real = DequantizeLinear({0}_codes, step, zero)".format
    graph = f"""g (float[n, h, w, 40] image) => (float[n, 40, h, w] y) {{
      x = Transpose<perm = [0, 3, 1, 2]>(image)
      first = DequantizeLinear(taps, small)  second = DequantizeLinear(mix, small)  {rounded("x")}
      a = Conv<pads = [1, 1, 1, 1], group = 40>(x_real, first)  {rounded("a")}
      b = Add(a_real, x_real)  c = HardSwish(b)  {rounded("c")}
      d = Conv(c_real, second)  {rounded("d")}  y = Add(d_real, c_real)
    }}"""
    weights = {"taps": np.int8(20 * random_array(40, 1, 3, 3)), "mix": np.int8(20 * random_array(40, 40, 1, 1))}
    constants = weights | {"step": np.float32(0.031), "zero": np.uint8(91), "small": np.float32(0.011)}
    return parse_model(graph, constants), {"image": random_array(3, 13, 11, 40)}


def tall_depthwise():
    port = "float[n, 70, h, w]"
    graph = f"""g ({port} x) => ({port} y) {{
      c = Conv<pads = [3, 1, 3, 3], group = 70>(x, k, bias)  s = Add(c, x)  y = Relu(s)
    }}"""
    constants = {"k": random_array(70, 1, 7, 5) / 6, "bias": random_array(70)}
    return parse_model(graph, constants), {"x": random_array(13, 70, 31, 75)}


def dense_block():
    graph = """g (float[n, 16, h, w] x) => (float[n, 24, h, w] y) {
      a = Conv(x, first)  b = Conv<pads = [1, 1, 1, 1]>(a, second)  s = Add(b, a)  c = Conv(s, third)
      all = Concat<axis = 1>(c, s, a)  y = Conv(all, last)
    }"""
    shapes = {"first": (40, 16, 1, 1), "second": (40, 40, 3, 3), "third": (8, 40, 1, 1), "last": (24, 88, 1, 1)}
    return parse_model(graph, {name: random_array(*shape) / 8 for name, shape in shapes.items()}), {
        "x": random_array(3, 16, 13, 11)
    }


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


def normed_rows(rows, quantised):
    """A norm, and a product whose weights have 16 bits or 4."""
    product, constants = "MatMul(normed, w)", {"w": random_array(288, 264) / 17}
    if quantised:
        product = "com.microsoft.MatMulNBits<K = 288, N = 264, bits = 4, block_size = 32>(normed, w, scales)"
        constants = {"w": random_array(264, 9, 16, dtype=np.uint8), "scales": random_array(264 * 9) / 64}
    graph = (
        f"g (float[{rows}, 288] x) => (float[{rows}, 264] y) {{ normed = RMSNormalization(x, gain)  y = {product} }}"
    )
    model = parse_model(graph, constants | {"gain": random_array(288)}, {"": 23, "com.microsoft": 1})
    return model, {"x": random_array(rows, 288)}


def product_with_lookup():
    """Both the product and its generated epilogue report faults."""
    graph = """g (float[3, 288] x, int64[3] ids) => (float[3, 264] y) {
        p = MatMul(x, w)  rows = Gather(table, ids)  y = Mul(p, rows) }"""
    model = parse_model(graph, {"w": random_array(288, 264) / 17, "table": random_array(5, 264)})
    return model, {"x": random_array(3, 288), "ids": np.int64([4, 0, 2])}


def sorts():
    graph = """g (float[a, b] x, int64[a, b] i) => (float[a, 5] top, int64[a, 5] at, float[a, b] y, float[a, b] z) {
      z = ScatterElements<axis = 1>(x, i, x)
      top, at = TopK(x, five)  sums = CumSum(x, one)  y = ScatterElements<axis = 1, reduction = "add">(x, i, sums)
    }"""
    inputs = {"x": random_array(3, 2049), "i": np.arange(3 * 2049).reshape(3, -1) % 77}
    return parse_model(graph, {"one": np.int64(1), "five": np.array([5])}), inputs


def top_k(length, kept):
    graph = "g (float[n, s] x) => (float[n, k] top, int64[n, k] at) { top, at = TopK(x, kept) }"
    return parse_model(graph, {"kept": np.array([kept])}), {"x": random_array(3, length)}


def normed_blocks(rows, depth, width):
    return transformer(depth, width), {"x": random_array(1, rows, depth)}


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


HOPPER_CASES = [
    ("hopper 64x64 blocks=2 split=4", "fp16", lambda: product(77, 1096, 200)),
    ("hopper 64x96 blocks=2", "tf32", lambda: product(130, 72, 187)),
    ("hopper 128x128 ping-pong blocks=1 paired", "fp16", lambda: product(17003, 264, 120)),
    ("hopper 128x64 blocks=2 holding", "fp16", lambda: product(68003, 40, 56)),
    ("hopper 128x256 blocks=1", "bf16", lambda: product(8501, 72, 248)),
    ("hopper 64x64", "fp16", lambda: convs((3, 72, 13, 11), 56)),
    ("hopper 64x64", "int8", lambda: convs((3, 80, 13, 11), 112)),
    ("hopper 64x", "int8", quantised_block),
    ("hopper 128x128", "fp8", lambda: convs((3, 16, 57, 71), 112)),
    ("hopper 64x64", "fp16", gate),
    ("hopper 64x32", "fp16", lambda: convs((3, 72, 13, 11), 72, group=3)),
    ("hopper 64x", "fp16", dense_block),
    ("hopper 256x32 halo", "fp16", volume),
    ("hopper 128x128 blocks=1 split=8", "fp16", lambda: product(1101, 4104, 120)),
    ("hopper 128x128 ping-pong", "fp16", lambda: normed_blocks(17003, 96, 120)),
    ("hopper 64x64 blocks=2 split=2", "fp16", lambda: normed_blocks(77, 352, 264)),
    ("hopper 64 queries by 64 keys persistent", "fp16", lambda: attention(51, 77, 32)),
    ("hopper 128 queries by 64 keys split=2", "fp16", lambda: attention(1, 197, 64, causal=1)),
    ("hopper 128 queries by 128 keys persistent", "fp16", lambda: masked_attention(17, 301, 72)),
    ("hopper 128 queries by 80 keys", "fp16", lambda: masked_attention(1, 301, 200)),
]
MMA_CASES = [
    ("mma 128x128", "fp16", lambda: product(11003, 264, 120)),
    ("mma 128x256", "int8", lambda: convs((2, 16, 77, 143), 240)),
    ("mma 128x96", "tf32", lambda: product(11003, 40, 96)),
    ("mma 256x64", "fp16", lambda: convs((4, 8, 105, 211), 56)),
    ("mma 128x64", "fp8", lambda: convs((2, 16, 77, 143), 48)),
    ("mma 64x128", "bf16", lambda: product(801, 2056, 251)),
    ("mma 128x32", "fp16", volume),
    ("mma 256x32", "fp16", lambda: convs((4, 8, 105, 211), 24)),
    ("mma 64x64", "int8", quantised_block),
    ("mma 64x64", "fp16", gate),
    ("mma 128x128", "fp16", lambda: normed_blocks(11003, 224, 120)),
    ("mma 64x64", "fp16", lambda: product(77, 1096, 201)),
    ("mma 64x64", "fp16", lambda: normed_rows(70, quantised=True)),
]
CLUSTER_CASES = [
    ("recurrence cluster", "fp16", lambda: recurrent("LSTM", 150, 131)),
    ("recurrence cluster", "fp32", lambda: recurrent("GRU", 70, 3)),
]
COMMON_CASES = [
    ("streaming", "fp16", lambda: normed_rows(3, quantised=False)),
    ("streaming", "fp16", lambda: normed_rows(1, quantised=True)),
    ("streaming", "fp16", product_with_lookup),
    ("depthwise", "fp16", lambda: convs((3, 40, 13, 11), 80, group=10)),
    ("exact 64x64 split", "fp32", lambda: product(131, 301, 67)),
    ("exact few", "fp32", lambda: product(11, 900, 301)),
    ("exact 128x64", "fp32", lambda: convs((3, 20, 23, 19), 68)),
    ("depthwise", "fp16", lambda: convs((3, 40, 13, 11), 40, group=40)),
    ("depthwise", "int8", quantised_block),
    ("depthwise strips 4", "fp16", tall_depthwise),
    ("flash", "fp16", lambda: masked_attention(1, 301, 40)),
    ("flash", "fp16", lambda: attention(2, 77, 40, causal=1)),
    ("flash 128", "fp16", lambda: masked_attention(1, 301, 128)),
    ("flash", "fp16", lambda: attention(1, 77, 512)),
    ("exact 64 queries", "fp32", lambda: attention(2, 77, 20)),
    ("sort", "fp32", sorts),
    ("sort", "fp32", lambda: top_k(77, 9)),
    ("sort", "fp32", lambda: top_k(301, 299)),
    ("sort", "fp32", lambda: top_k(3001, 1100)),
    ("excitation", "fp16", lambda: (excitation(232, 58), {"x": images(3, 232, 13, 11)})),
    ("excitation", "fp32", lambda: (excitation(72, 300, is_dense=True), {"x": images(1001, 72, 2, 1)})),
    ("exact 16 queries", "fp32", lambda: masked_attention(1, 301, 20)),
    ("generated group_norm", "fp32", lambda: group_norm(13, 4)),
    ("generated norm_moments", "fp32", lambda: group_norm(171, 40)),
    ("generated tiles", "fp32", transpose),
    ("recurrence block", "fp32", lambda: recurrent("GRU", 45, 3)),
    ("recurrence grid", "fp16", lambda: recurrent("GRU", 150, 11)),
    ("recurrence stepwise", "fp16", lambda: recurrent("GRU", 152, 11)),
]


def build_case(case, monkeypatch, **options):
    """An engine with the case's tactic and no tuning, and its inputs."""
    tactic, precision, make = case
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    model, inputs = make()
    samples = [inputs] if precision in ("int8", "fp8") else ()
    shapes = {name: array.shape for name, array in inputs.items()}
    portable = propfan.build(model, device="none", precision=precision, samples=samples, shapes=shapes)
    engine = propfan.load(portable.to_bytes(), device="cuda", tuning="never", **options)
    assert any(layer.tactic.startswith(tactic) for layer in engine.layers), tactic
    return engine, inputs
