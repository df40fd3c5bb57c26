"""`propfan deploy triton`. tests/packages/triton_cases.py serves what it writes."""

import os
import re
from pathlib import Path

import onnx
import pytest

import propfan
from support import ROOT, assert_close, parse_model, random_array
from support.packages import run_tests_with
from support.sandbox import sandbox

ROWS = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


@pytest.fixture
def deploy(cli, tmp_path, monkeypatch):
    """Returns the configuration on one line, and what the command said."""
    monkeypatch.chdir(tmp_path)

    def run(graph, *options, status=0):
        onnx.save(parse_model(graph), "net.onnx")
        result = cli("deploy", "triton", "net.onnx", "-o", "repo", *options, status=status)
        config = Path("repo/net/config.pbtxt")
        return " ".join(config.read_text().split()) if config.exists() else None, result.stderr

    return run


def test_the_repository(deploy):
    graph = (
        "g (float[n, 4] x) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) axes = Constant<value_ints = [1]>() }"
    )
    config, _ = deploy(graph, "--dim", "n=1:4:32", "--instances", "3", "--device", "cpu", "--threads", "2")
    assert config == (
        'backend: "python" max_batch_size: 32 input { name: "x" data_type: TYPE_FP32 dims: [4] } '
        'output { name: "y" data_type: TYPE_FP32 dims: [1] reshape: { shape: [] } } '
        "instance_group { count: 3 kind: KIND_CPU } dynamic_batching { max_queue_delay_microseconds: 100 } "
        'parameters { key: "threads" value { string_value: "2" } }'
    )
    assert os.listdir("repo") == ["net"]
    assert sorted(os.listdir("repo/net/1")) == ["model.engine", "model.py"]
    x = random_array(2, 4)
    assert_close(propfan.load("repo/net/1/model.engine").run({"x": x})["y"], x.sum(1))


def test_an_engine_joins_a_repository(deploy, cli):
    assert "max_batch_size: 8 " in deploy(ROWS)[0]
    cli("deploy", "triton", "repo/net/1/model.engine", "-o", "repo", "--name", "other", "--max-batch-size", "5")
    assert "max_batch_size: 5\n" in Path("repo/other/config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("g (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }", "'x' has no dynamic first axis"),
        ("g (float[n, 4] x) => (float[m, 4] y) { y = Concat<axis = 0>(x, x) }", "'y' does not have one row"),
        ("g (float[n, 4] x) => (float[n, n] y) { t = Transpose(x)  y = MatMul(x, t) }", "'y' does not have one row"),
        ("g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }", "depend on the other rows"),
        ("g (float[n, 4] x) => (float[n, 4] y) { a = Constant<value_int = 0>()  y = CumSum(x, a) }", "other rows"),
    ],
)
def test_requests_that_would_affect_each_other_are_not_batched(deploy, graph, reason):
    config, messages = deploy(graph)
    assert "max_batch_size: 0 " in config and "dynamic_batching" not in config
    assert re.search(f"will not be batched: .*{reason}", messages)


@pytest.mark.parametrize("device", ["cpu", "none"])
def test_batches_that_are_asked_for_are_refused_if_rows_mix(deploy, device):
    graph = "g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }"
    config, messages = deploy(graph, "--max-batch-size", "4", "--device", device)
    assert "max_batch_size: 0 " in config and "may depend on the other rows, from Softmax" in messages


def test_rows_are_found_independent_on_every_device(cli, tmp_path, device):
    for name in ("tiny_bert", "tiny_resnet"):
        model = ROOT / f"tests/data/{name}.dynamo.onnx"
        inputs = ["--samples", next((ROOT / "tests/data").glob(f"{name}.3*.inputs.npz"))]
        assert "batches of up to 3" in cli("deploy", "triton", model, "-o", "repo", "--device", device, *inputs).stdout


def test_a_model_that_is_there_is_kept(deploy):
    deploy(ROWS)
    Path("repo/net/config.pbtxt").write_text("edited")
    config, messages = deploy(ROWS, status=2)
    assert config == "edited" and "'repo/net' exists" in messages


@pytest.mark.parametrize(
    ("graph", "options", "status", "message"),
    [
        (ROWS, ["--name", "../up"], 2, "cannot name"),
        (ROWS, ["--instances", "0"], 2, "deploy triton --help"),
        (ROWS, ["--io", "y=bfloat16"], 1, "--io y=float32"),
        ("g (float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", [], 1, "cannot describe output 'y'"),
    ],
)
def test_refusals_write_nothing(deploy, graph, options, status, message):
    assert message in deploy(graph, *options, status=status)[1]
    assert os.listdir() == ["net.onnx"]


@pytest.mark.slow
def test_on_the_real_server():
    run_tests_with("triton", start=sandbox())
