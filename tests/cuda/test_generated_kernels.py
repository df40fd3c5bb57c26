"""Positions in generated kernels are right at real sizes: on the GPU, and on the host with checks for overflow."""

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.emulator import use_device

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])


def run(model, inputs, device, **options):
    with use_device(device) as name:
        shapes = {key: array.shape for key, array in inputs.items()}
        return propfan.build(model, device=name, tuning="never", **{"shapes": shapes} | options).run(inputs)["y"]


def test_patches_are_folded_back_into_their_places(device):
    graph = """g (float[n, 144, 32, 32] x) => (float[n, 8, 32, 32] y) {
      a = Reshape(x, cells)  b = Transpose<perm = [0, 2, 1, 3]>(a)
      c = Reshape(b, patches)  d = Transpose<perm = [0, 3, 2, 1]>(c)
      e = Reshape(d, rows)  f = LayerNormalization(e, gain)
      h = Reshape(f, groups)  i = Transpose<perm = [0, 3, 2, 1]>(h)
      j = Reshape(i, pairs)  k = Transpose<perm = [0, 2, 1, 3]>(j)
      l = Reshape(k, image)  y = Conv(l, w)
    }"""
    shapes = {"cells": [-1, 2, 16, 2], "patches": [-1, 144, 256, 4], "rows": [-1, 256, 144]}
    shapes |= {"groups": [-1, 4, 256, 144], "pairs": [-1, 16, 2, 2], "image": [-1, 144, 32, 32]}
    model = parse_model(graph, shapes | {"gain": random_array(144), "w": random_array(8, 144, 1, 1)})
    inputs = {"x": random_array(16, 144, 32, 32)}
    assert relative_error(run(model, inputs, device), oracle(model, inputs)["y"]) < 1e-5


def test_a_group_norm_of_a_large_image(device):
    graph = """g (float[n, 1, 512, 512] x) => (float[n, 1, 512, 512] y) {
      a = Conv(x, u)  b = Reshape(a, groups)  c = InstanceNormalization(b, ones, zeros)
      size = Shape(a)  d = Reshape(c, size)  e = Mul(d, gain)  y = Conv(e, v)
    }"""
    constants = {"u": random_array(128, 1, 1, 1), "v": random_array(1, 128, 1, 1), "gain": random_array(128, 1, 1)}
    constants |= {"groups": [0, 32, -1], "ones": np.ones(32, np.float32), "zeros": np.zeros(32, np.float32)}
    x = random_array(1, 1, 512, 512)
    groups = (x * constants["u"].reshape(1, 128, 1, 1)).reshape(32, -1)
    groups = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    expected = (constants["v"].ravel() * constants["gain"].ravel()) @ groups.reshape(128, -1)
    assert relative_error(run(parse_model(graph, constants), {"x": x}, device).ravel(), expected) < 1e-4


@pytest.mark.parametrize("rows", [3, 32_767, 32_768, 32_769, 70_000])
def test_positions_beyond_32_bits_in_a_tensor_that_is_never_stored(device, rows):
    """The kernel is made for few rows, and must notice by itself when it needs 64 bits."""
    if device == "cpu":
        pytest.skip("the CPU stores it")
    graph = """g (int64[n, 1] x, int64[1, 65536] z) => (int64[?] y) {
      all = Add(x, z)  flat = Reshape(all, any)  y = Slice(flat, last, least, zero, stride)
    }"""
    step = 1_000_003
    model = parse_model(graph, {"any": [-1], "last": [-1], "least": [-(2**62)], "zero": [0], "stride": [-step]})
    inputs = {"x": np.arange(rows).reshape(-1, 1) * 65536, "z": np.arange(65536).reshape(1, -1)}
    y = run(model, inputs, device, shapes={"x": (40, 1)})
    np.testing.assert_array_equal(y, np.arange(rows * 65536 - 1, -1, -step))


@pytest.mark.parametrize("width", [64, 200, 768])
def test_a_norm_of_many_rows_and_then_of_odd_counts(device, width):
    """With so many, each warp takes two."""
    graph = f"g (float[n, {width}] x) => (float[n, {width}] y) {{ y = LayerNormalization(x, gain, bias) }}"
    model = parse_model(graph, {"gain": random_array(width), "bias": random_array(width)})
    for rows in (1, 5, 4099):
        inputs = {"x": random_array(rows, width) + np.arange(rows, dtype=np.float32)[:, None] % 5}
        y = run(model, inputs, device, shapes={"x": (20_000, width)})
        assert relative_error(y, oracle(model, inputs)["y"]) < 1e-5
