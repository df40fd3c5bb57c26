"""The parts of a Concat of channels are stored in their places, and read from there."""

import re

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device
from support.generations import stand_in_for

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])


@pytest.fixture(autouse=True)
def on_hopper_with_every_tactic_checked(device, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_CHECK", "1")
    if device == "cuda":
        stand_in_for("sm_90", monkeypatch)


def model_of(body, outputs="y"):
    """`w32_16_3` are the weights of 32 filters on 16 channels in a window of 3, and a letter may follow."""
    constants = {}
    for name, *sizes in sorted(set(re.findall(r"\b(w(\d+)_(\d+)_(\d)\w?)\b", body))):
        filters, channels, size = map(int, sizes)
        constants[name] = random_array(filters, channels, size, size) / np.float32(size * channels**0.5)
    constants |= {"two": np.float32([1, 1, 2, 2])} if "two" in body else {}
    body = re.sub(r"Conv\((\w+, w\d+_\d+_3)", r"Conv<pads = [1, 1, 1, 1]>(\1", body).replace("Cat", "Concat<axis = 1>")
    ports = ", ".join(f"float[?, ?, ?, ?] {name}" for name in outputs.split())
    return parse_model(f"g (float[n, 16, h, w] x) => ({ports}) {{ {body} }}", constants)


def layers_of(device, model, precision="fp16"):
    sizes = [(2, 10, 14), (1, 2, 2), (3, 62, 58) if device == "cuda" else (3, 4, 6)]
    samples = [{"x": random_array(batch, 16, *image)} for batch, *image in sizes]
    with use_device(device) as name:
        engine = propfan.build(model, device=name, precision=precision, shapes={"x": samples[0]["x"].shape})
        for inputs in samples:
            first, *others = (engine.run(inputs) for _ in range(3))
            for output, expected in oracle(model, inputs).items():
                assert relative_error(first[output], expected) < 3e-3
                assert all(np.array_equal(first[output], other[output]) for other in others)
        assert engine.run({"x": samples[0]["x"][:0]})["y"].shape[0] == 0
        return [layer.detail for layer in engine.layers]


def copies(layers):
    return sum("Concat" in layer or "Slice" in layer for layer in layers)


DENSE = """a = Conv(x, w32_16_1)
  p = Conv(a, w16_32_3)  b = LeakyRelu(p)  ab = Cat(a, b)
  q = Conv(ab, w24_48_3)  c = LeakyRelu(q)  abc = Cat(a, b, c)
  r = Conv(abc, w32_72_3)  d = Add(r, a)
  s = Conv(d, w8_32_3)  de = Cat(d, s)  y = Conv(de, w8_40_1)"""
SPLIT = """p = Conv(x, w48_16_1)  g = Sigmoid(p)  m = Mul(p, g)  a, b = Split<axis = 1, num_outputs = 2>(m)
  q = Conv(b, w24_24_3)  c = Add(q, b)  r = Conv(c, w24_24_3a)  d = Mul(r, c)
  all = Cat(a, b, c, d)  y = Conv(all, w16_96_1)"""
BRANCHES = """s = Conv(x, w32_16_3)  a = Conv(s, w8_32_3)  p = Conv(s, w16_32_1)  r = Relu(p)  b = Conv(r, w40_16_3)
  c = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(s)  all = Cat(a, b, c)  y = Conv(all, w16_80_1)"""
PYRAMID = """a = Conv(x, w16_16_1)
  b = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)  c = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(b)
  all = Cat(a, b, c)  y = Conv(all, w16_48_1)"""
SKIP = """p = Conv(x, w24_16_3)  n = Relu(p)  down = Conv<strides = [2, 2]>(n, w32_24_2)  up = Resize(down, , two)
  all = Cat(up, n)  y = Conv(all, w16_56_3)"""
UNPADDED = """a = Conv(x, w16_16_1)  z = Conv<pads = [1, 0, 0, 0]>(a, w8_16_2)
  b = Conv(a, w8_16_3)  all = Cat(b, a)  y = Conv(all, w8_24_1)"""


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize(
    "body", [DENSE, SPLIT, BRANCHES, PYRAMID, SKIP], ids=["dense", "split", "branches", "pyramid", "skip"]
)
def test_no_kernel_copies_the_parts(device, body, precision):
    assert copies(layers_of(device, model_of(body), precision)) == 0


def test_a_narrow_window_reads_only_its_own_channels(device):
    assert copies(layers_of(device, model_of(UNPADDED, "y z"))) == 0


@pytest.mark.parametrize(
    "rest",
    [
        "all = Cat(a, b, a)  y = Conv(all, w8_48_1)",
        "ab = Cat(a, b)  ba = Cat(b, a)  p = Conv(ab, w8_32_1)  q = Conv(ba, w8_32_3)  y = Add(p, q)",
        "d = Conv<group = 16>(a, w16_1_1)  all = Cat(a, b, d)  y = Conv(all, w8_48_1)",
        "c = Conv(x, w12_16_1)  all = Cat(a, c, b)  y = Conv(all, w8_44_1)",
        "all = Cat(a, b)  y = Concat<axis = 0>(all, all)",
        "c = Relu(x)  d = Neg(x)  all = Cat(c, a, d, b)  y = Conv(all, w8_64_1)",
        "c = Conv(x, w16_16_1a)  ab = Cat(a, b)  all = Cat(ab, c)  p = Conv(ab, w8_32_1)  q = Conv(all, w8_48_1)"
        "  y = Add(p, q)",
        "t = NonZero(a)  count = Size(t)  f = Cast<to = 1>(count)  s = Sign(f)  c = Mul(b, s)  all = Cat(a, c)"
        "  y = Conv(all, w8_32_1)",
    ],
    ids=["twice", "two orders", "depthwise", "odd", "moved", "apart", "nested", "host between"],
)
def test_parts_that_cannot_all_be_in_place(device, rest):
    layers_of(device, model_of(f"a = Conv(x, w16_16_1)  b = Conv(x, w16_16_3)  {rest}"))


def test_a_part_that_is_an_output_too(device):
    layers_of(
        device,
        model_of("a = Conv(x, w16_16_1)  b = Conv(a, w16_16_3)  all = Cat(a, b)  y = Conv(all, w8_32_1)", "y a all"),
    )
