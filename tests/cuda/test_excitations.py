"""Squeeze-and-excitation is one layer on the GPU, however its dense layers and its gate are spelled."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device
from support.fused_blocks import excitation, images

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

BOUNDS = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}


def excitations(device, model, samples, precision):
    """Checks the results, and counts such layers."""
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, shapes={"x": samples[0].shape}, tuning="never")
        for x in samples:
            for output, expected in oracle(model, {"x": x}).items():
                assert relative_error(engine.run({"x": x})[output], expected) < BOUNDS[precision]
        return sum(layer.detail.startswith("excitation") for layer in engine.layers)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("channels", "hidden", "precision"),
    [(24, 2, "fp16"), (144, 6, "fp16"), (232, 58, "bf16"), (712, 300, "fp16"), (72, 24, "fp32"), (264, 512, "fp32")],
)
def test_sizes_and_spellings(device, channels, hidden, precision, is_dense):
    sizes = [(3, 7, 9), (1, 1, 1), *([(1, 131, 97), (1301, 3, 2), (37, 29, 31)] if device == "cuda" else [])]
    samples = [images(count, channels, *rest) for count, *rest in sizes]
    assert excitations(device, excitation(channels, hidden, is_dense), samples, precision) == 1


@pytest.mark.parametrize(
    ("mean", "use", "count"),
    [
        ("m = ReduceMean(x, one)", "y = Mul(gate, x)", 1),
        ("m = ReduceMean(x, one)", "half = Slice(x, one, nine, one)  y = Add(gate, half)", 1),
        ("m = ReduceMax(x, one)", "y = Mul(gate, x)", 0),
        ("t = Transpose<perm = [0, 2, 1]>(x)  m = ReduceMean(t, one)", "y = Mul(gate, x)", 0),
        ("m = ReduceMean(x, one)", "t = Transpose<perm = [0, 2, 1]>(gate)  y = Mul(t, x)", 0),
        ("m = ReduceMean(x, one)", "t = Transpose<perm = [1, 0, 2]>(gate)  y = Mul(t, x)", 0),
    ],
)
def test_only_the_gate_of_an_elements_own_image_and_channel(device, mean, use, count):
    graph = f"""g (float[24, 24, 24] x) => (float[24, a, 24] y) {{
      {mean}  p = MatMul(m, first)  r = Tanh(p)  gate = MatMul(r, second)  {use}
    }}"""
    constants = {"first": random_array(24, 5), "second": random_array(5, 24), "one": [1], "nine": np.array([9])}
    assert excitations(device, parse_model(graph, constants), [random_array(24, 24, 24)], "fp32") == count
