"""Blocks of real networks that the GPU computes in fewer kernels than they have layers."""

import numpy as np

from support.models import parse_model, random_array

NORMS = {
    "layer": "LayerNormalization<epsilon = 1e-12>({0}, gain{1}, shift{1})",
    "rms": "RMSNormalization({0}, gain{1})",
}


def transformer(depth, width, norm="layer", is_after=True, **given):
    """Two feed-forward blocks on x [n, s, depth]. A norm `is_after` the residual sum, or else before each block."""
    lines, constants = ["e = MatMul(x, entry)  h0 = Add(e, offset)"], {"offset": random_array(depth)}
    constants["entry"] = random_array(depth, depth) / depth**0.5
    for i in range(2):
        lines.append(f"""n{i} = {NORMS[norm].format(f"h{i}", i)}
          u{i} = MatMul(n{i}, up{i})  b{i} = Add(u{i}, bias{i})  a{i} = Gelu(b{i})
          d{i} = MatMul(a{i}, down{i})  h{i + 1} = Add(d{i}, {"n" if is_after else "h"}{i})""")
        constants[f"gain{i}"] = 1 + random_array(depth) / 2
        constants[f"up{i}"] = random_array(depth, width) / depth**0.5
        constants[f"down{i}"] = random_array(width, depth) / width**0.5
        constants[f"bias{i}"] = random_array(width)
        if norm == "layer":
            constants[f"shift{i}"] = random_array(depth)
    graph = f"g (float[n, s, {depth}] x) => (float[n, s, {depth}] h2) {{ {' '.join(lines)} }}"
    return parse_model(graph, {name: np.float32(value) for name, value in (constants | given).items()}, 23)


def excitation(channels, hidden, is_dense=False):
    """On x [n, channels, h, w]: as EfficientNet has it, or with Gemm, a hard sigmoid and a residual."""
    first, second = random_array(hidden, channels) / channels**0.5, random_array(channels, hidden) / hidden**0.5
    constants = {"first_bias": random_array(hidden), "second_bias": random_array(channels)}
    if is_dense:
        layers = """f = Flatten(m)  a = Gemm<transB = 1>(f, first, first_bias)  r = Relu(a)
          b = Gemm<transB = 1>(r, second, second_bias)  s = HardSigmoid(b)  gate = Unsqueeze(s, space)
          p = Mul(z, gate)  q = Add(p, z)  y = Relu(q)"""
        constants |= {"first": first, "second": second, "space": np.array([2, 3])}
    else:
        layers = """a = Conv(m, first, first_bias)  s = Sigmoid(a)  r = Mul(a, s)
          b = Conv(r, second, second_bias)  gate = Sigmoid(b)  y = Mul(z, gate)"""
        constants |= {"first": first[..., None, None], "second": second[..., None, None]}
    graph = f"""g (float[n, {channels}, h, w] x) => (float[n, {channels}, h, w] out) {{
      z = Conv<group = {channels}>(x, before)  m = GlobalAveragePool(z)  {layers}
      out = Conv<group = {channels}, pads = [1, 0, 1, 0]>(y, after)
    }}"""
    constants |= {"before": random_array(channels, 1, 1, 1), "after": random_array(channels, 1, 3, 1)}
    return parse_model(graph, constants)


def images(count, channels, height, width):
    """Each has means of its own."""
    return random_array(count, channels, height, width) + 2 * random_array(count, channels, 1, 1)
