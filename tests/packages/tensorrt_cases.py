"""NVIDIA's own parser and builder on what `propfan export` writes."""

import shutil

import numpy as np
import onnx
import pytest
import tensorrt_rtx_bindings as trt

import propfan
from propfan._tensorrt import make_profiles
from support import ROOT, parse_model

DATA = ROOT / "tests/data"
RESHAPE = parse_model("g (float[N] x, int64[2] size) => (float[A, B] y) { z = Reshape(x, size)  y = Relu(z) }")


@pytest.mark.parametrize(
    ("exporter", "precision"),  # the older exporter's opset has no FP8
    [
        *(("dynamo", name) for name in ("model", "fp16", "int8", "fp8")),
        ("torchscript", "fp16"),
        ("torchscript", "int8"),
    ],
)
@pytest.mark.parametrize(("name", "size"), [("tiny_bert", "3x17"), ("tiny_resnet", "3")])
def test_tensorrt_builds_each_precision(name, size, exporter, precision, cli, tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "tmp").mkdir()
    shutil.copy(DATA / f"{name}.{size}.inputs.npz", tmp_path / "samples")
    options = ["--precision", precision, "--samples", "samples", "--dim", "batch=1:2:4,5:8:16"]
    cli("export", DATA / f"{name}.{exporter}.onnx", "--tensorrt-plan", "-o", "plan", *options, env={"TMPDIR": "tmp"})
    assert "is a TensorRT plan" in cli("run", "plan", status=2).stderr
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("mask", ["Identity(scores)", "Add(scores, mask)"], ids=["plain", "masked"])
def test_fp16_attention_that_replaces_nans(mask, cli, tmp_path):
    model = parse_model(
        f"""g (float[N, 2, 8, 16] q, float[N, 2, 16, 8] k, float[N, 2, 8, 16] v, float[N, 1, 1, 8] mask)
              => (float[N, 2, 8, 16] y) {{
            scores = MatMul(q, k)  masked = {mask}  weights = Softmax(masked)
            empty = IsNaN(weights)  safe = Where(empty, zero, weights)  y = MatMul(safe, v)
        }}""",
        {"zero": np.float32(0)},
    )
    onnx.save(model, tmp_path / "model.onnx")
    cli("export", "model.onnx", "--tensorrt-plan", "--precision", "fp16", "-o", "plan")
    assert (tmp_path / "plan").read_bytes().startswith(b"vtrt")


def test_the_plan_gets_the_engines_profiles():
    profiles = [{"shapes": {"x": [(1,), (4,), (8,)]}}, {"shapes": {"x": (64,)}}]
    engine = propfan.build(RESHAPE, device="none", profiles=profiles, values={"size": [(1, 1), (2, 2), (8, 8)]})
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(RESHAPE.SerializeToString())
    made = list(make_profiles(builder, network, engine))
    assert [[shape[0] for shape in profile.get_shape("x")] for profile in made] == [[1, 4, 8], [64, 64, 64]]
    assert np.array_equal(made[0].get_shape_input("size"), [(1, 1), (2, 2), (8, 8)])


@pytest.mark.parametrize(
    ("model", "options", "status", "mentions"),
    [
        (parse_model("g (float[2, 2] x) => (float y) { y = Det(x) }"), [], 1, "Det"),
        (RESHAPE, [], 2, "--values"),
        (RESHAPE, ["--io", "x=float16"], 2, "--io"),
    ],
)
def test_a_refusal_keeps_the_old_file(model, options, status, mentions, cli, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "plan").write_text("old")
    assert mentions in cli("export", "model.onnx", "--tensorrt-plan", "-o", "plan", *options, status=status).stderr
    assert (tmp_path / "plan").read_text() == "old"
