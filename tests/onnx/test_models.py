"""Real exporter output against FP32 PyTorch: tiny models that are kept in data/, and whole ones where PyTorch is."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import ROOT, assert_close, check, oracle, parse_model, random_array, relative_error

DATA = ROOT / "tests/data"
SIZES = {"tiny_bert": ("1x32", "3x17"), "tiny_resnet": ("1", "3")}
BOUNDS = {"fp32": 1e-4, "fp16": 1e-2}

both_exporters = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
tuned_devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


def build(model, exporter, device, **options):
    return propfan.build(DATA / f"{model}.{exporter}.onnx", device=device, **options)


def data_file(model, size, role):
    return DATA / f"{model}.{size}.{role}.npz"


def largest_error(engine, model, size):
    outputs = engine.run(dict(np.load(data_file(model, size, "inputs"))))
    return max(relative_error(outputs[name], y) for name, y in np.load(data_file(model, size, "outputs")).items())


@both_exporters
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("model", SIZES)
def test_one_engine_serves_every_shape_from_two_threads(model, precision, exporter, device):
    engine = build(model, exporter, device, precision=precision)
    with ThreadPoolExecutor(2) as pool:
        errors = list(pool.map(lambda size: largest_error(engine, model, size), SIZES[model] * 3))
    assert all(error < BOUNDS[precision] for error in errors), errors


@both_exporters
@pytest.mark.parametrize("model", SIZES)
def test_a_saved_engine_runs_in_another_process(model, exporter, device, cli, tmp_path):
    build(model, exporter, device).save(tmp_path / "engine")
    for size in SIZES[model]:
        files = ["--inputs", data_file(model, size, "inputs"), "--outputs", data_file(model, size, "outputs")]
        assert "PASSED: 1 of 1" in cli("verify", "engine", *files, "--device", device).stdout


@both_exporters
def test_padding_does_not_reach_the_other_tokens(exporter, device):
    engine = build("tiny_bert", exporter, device)
    inputs = dict(np.load(data_file("tiny_bert", "3x17", "inputs")))
    kept = inputs["attention_mask"] == 1
    assert not kept.all()
    changed = inputs | {"input_ids": np.where(kept, inputs["input_ids"], 7)}
    first, second = (engine.run(each)["last_hidden_state"] for each in (inputs, changed))
    np.testing.assert_array_equal(first[kept], second[kept])


@both_exporters
@tuned_devices
def test_attention_is_one_layer(exporter, device):
    kinds = [layer.kind for layer in build("tiny_bert", exporter, device).layers]
    assert kinds.count("Attention") == 1
    # Q, K and V together, the projection, and the two of the feed-forward block.
    assert kinds.count("MatMul") == 4


def test_sizes_divide_towards_zero(device):
    model = parse_model(
        "g (float[n] x) => (int64[3] y) { n = Shape(x)  less = Sub(n, offsets)  y = Div(less, four) }",
        {"offsets": np.int64([1, 3, 4]), "four": np.int64(4)},
    )
    engine = propfan.build(model, device=device)
    for size in range(9):
        inputs = {"x": random_array(size)}
        assert_close(engine.run(inputs), oracle(model, inputs))


def test_strided_sizes_as_dynamo_computes_them_stay_symbolic(device):
    """Speech and segmentation transformers split heads by a length that the exporter derives from the input's."""
    layers = "".join(
        f"""heads{i} = Reshape(x{i}, split)  shape{i} = Shape <start = 1> (heads{i})
        folded{i} = Concat <axis = 0> (open, shape{i})  again{i} = Reshape(heads{i}, folded{i})
        joined{i} = Reshape(again{i}, join)  x{i + 1} = Add(joined{i}, x{i})
        """
        for i in range(2)
    )
    model = parse_model(
        f"""g (float[1, 4, n] x) => (float[1, m, 4] x2) {{
            n = Shape <start = 2> (x)  less = Sub(n, three)  quotient = Div(less, two)  length = Add(quotient, one)
            pooled = MaxPool <kernel_shape = [3], strides = [2]> (x)  x0 = Transpose <perm = [0, 2, 1]> (pooled)
            split = Concat <axis = 0> (one, length, open, two)  join = Concat <axis = 0> (one, length, open)
            {layers}
        }}""",
        {"one": [1], "two": [2], "three": [3], "open": [-1]},
    )
    engine = check(model, {"x": random_array(1, 4, 77)}, device)
    assert not any(layer.on_host for layer in engine.layers)
    # The file holds the size expressions as text.
    assert len(engine.to_bytes()) < 50_000


@pytest.mark.slow
@tuned_devices
def test_whole_models(device, tmp_path):
    if not all(map(importlib.util.find_spec, ["torch", "timm", "transformers", "onnxscript"])):
        pytest.skip("needs the packages in bench/requirements.txt")
    command = [sys.executable, "-m", "bench", "check", "--device", device, "--work", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
