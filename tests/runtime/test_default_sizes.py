"""With no sizes given, a build and the commands find ones that the model takes."""

import json

import numpy as np
import onnx
import pytest

import propfan
from support import make_model, node, parse_model, random_array


def decoder(total, length="sequence_length"):
    """The mask covers the cache and the new tokens."""
    inputs = {"x": ["batch", length], "past": ["batch", "past_sequence_length"], "mask": ["batch", total]}
    nodes = [node("Concat", "past x", "keys", axis=1), node("Mul", "keys mask", "y")]
    return make_model(nodes, {name: (np.float32, shape) for name, shape in inputs.items()}, ["y"])


def tuned(model, **options):
    engine = propfan.build(model, device="reference", **options)
    engine.run({port.name: np.zeros(port.range[1], np.float32) for port in engine.inputs})
    return {port.name: port.range for port in engine.inputs}


@pytest.mark.parametrize(
    ("total", "length", "size"),
    [
        ("past_sequence_length + sequence_length", "sequence_length", 256),
        ("past_sequence_length + 1", 1, 129),
        ("floor((2*past_sequence_length - -4)/2)", 2, 130),
        ("total-length", "sequence_length", 256),
        ("past_sequence_length + 7", 1, 129),
        ("((((", 1, 129),
    ],
)
def test_an_axis_follows_the_formula_in_its_name_if_the_model_agrees(total, length, size):
    assert tuned(decoder(total, length))["mask"][1] == (1, size)


def test_a_formula_gives_a_range_from_those_of_its_names():
    dims = {"past_sequence_length": (0, 100, 500), "sequence_length": (1, 1, 8)}
    ranges = tuned(decoder("past_sequence_length + sequence_length"), dims=dims)
    assert ranges["mask"] == ((1, 1), (1, 101), (1, 508))


@pytest.mark.parametrize("window", [400, 16_000])
def test_a_signal_is_long_enough_for_several_frames(window):
    text = "g (float[batch, 1, samples] x) => (y) { y = Conv<strides = [320]>(x, w) }"
    [(_, (_, _, samples), _)] = tuned(parse_model(text, {"w": random_array(1, 1, window)})).values()
    assert window + 320 <= samples <= 8 * window


def test_an_image_gets_the_one_size_that_fits():
    text = "g (float[1, h, w] x) => (y) { flat = Flatten(x)  y = MatMul(flat, table) }"
    [(_, (_, height, width), _)] = tuned(parse_model(text, {"table": random_array(37 * 37, 1)})).values()
    assert height * width == 37 * 37


def test_bench_tries_other_sizes_where_only_a_run_shows_the_limit(cli, tmp_path):
    text = "g (float[batch, length] x) => (y) { ones = Equal(x, x)  steps = Cast<to = 7>(ones)"
    text += " places = CumSum(steps, axis)  y = Gather(table, places) }"
    onnx.save(parse_model(text, {"axis": np.int64(1), "table": random_array(77, 4)}), tmp_path / "text.onnx")
    assert json.loads(cli("bench", "text.onnx", "--runs", "1", "--json").stdout)["inputs"] == {"x": [1, 64]}


def test_bench_says_in_two_lines_which_sizes_to_give(cli, tmp_path):
    text = "g (float[batch, 1, samples] x, float[?] z) => (y) { y = MaxPool<kernel_shape = [9000000]>(x) }"
    onnx.save(parse_model(text), tmp_path / "long.onnx")
    error = cli("bench", "long.onnx", status=2).stderr.partition("propfan: error: ")[2]
    _, advice = error.splitlines()
    assert "--dim batch=SIZE --dim samples=SIZE --shape z=SHAPE" in advice and len(error) < 400
