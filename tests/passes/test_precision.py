"""INT8, FP8, FP16 by measured ranges, pinned nodes, and the tools that find and export them."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.models import make_model, node
from support.precision import (
    dense_layers,
    images,
    product_types,
    quantised_by_onnx_runtime,
    residual_network,
    rows,
    save_case,
    tiny_bert,
)

# Rounding to 7 bits of magnitude, or to 3 bits of fraction, over a few layers.
TOLERANCES = {"fp16": 3e-3, "int8": 3e-2, "fp8": 8e-2}


def error_of(engine, model, inputs):
    ((name, expected),) = oracle(model, inputs).items()
    return relative_error(engine.run(inputs)[name], expected)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_residual_network_in_8_bits(device, precision):
    model, (inputs,) = residual_network(), images(1, seed=2)
    built = propfan.build(model, device="none", precision=precision, samples=iter(images(8)))
    assert built.weight_bytes < 0.3 * propfan.build(model, device="none").weight_bytes
    engine = propfan.load(built.to_bytes(), device=device)
    assert engine.precision == precision
    assert TOLERANCES["fp16"] < error_of(engine, model, inputs) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_transformer_in_8_bits(device, precision, exporter):
    model, (inputs,) = tiny_bert(exporter)
    engine = propfan.build(model, device=device, precision=precision, samples=[inputs])
    assert error_of(engine, model, inputs) < TOLERANCES[precision]
    assert device == "reference" or "Attention" in [layer.kind for layer in engine.layers]


def with_outlier(model, samples):
    """One input channel is a hundred times larger, and its weights as much smaller."""
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    weights[3] /= 100
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w0"))
    for sample in samples:
        sample["x"][:, 3] *= 100
    return model, samples


def test_an_outlier_channel_is_smoothed_into_the_weights(device):
    model, samples = with_outlier(dense_layers(1), rows(4))
    ranges = propfan.calibrate(model, samples, device=device)
    plain = {name: (low, high) for name, (low, high, _) in ranges.items()}
    errors = [
        error_of(propfan.build(model, device=device, precision="int8", calibration=calibration), model, samples[0])
        for calibration in (ranges, plain)
    ]
    assert errors[0] < errors[1] / 5


def test_smoothing_leaves_room_for_channels_that_were_quiet(device):
    model, samples = with_outlier(dense_layers(1), rows(4))
    for sample in samples[1:]:
        sample["x"][:, 8:] /= 20
    engine = propfan.build(model, device=device, precision="int8", samples=samples[1:])
    assert error_of(engine, model, samples[0]) < TOLERANCES["int8"]


def test_pooled_features_are_not_smoothed(device):
    model = parse_model(
        "g (float[N, 4, 32] x) => (float[N, 32] y) { m = ReduceMean<keepdims = 0>(x, axes) y = MatMul(m, w) }",
        {"axes": np.array([1]), "w": random_array(32, 32)},
    )
    x = random_array(64, 4, 32)
    seen = x * np.where(np.arange(32) < 2, 1, 0.01).astype(np.float32)
    seen[0, :, 0] = np.abs(x.mean(axis=1)).max()  # so that the tensor's range clips nothing
    engine = propfan.build(model, device=device, precision="int8", samples=[{"x": seen}])
    assert error_of(engine, model, {"x": x}) < TOLERANCES["int8"]


def test_a_relu_before_an_unpadded_product_gets_all_256_codes(device):
    model = parse_model(
        "g (float[N, 8] x) => (float[N, 8] y) { r = Relu(x) y = MatMul(r, w) }", {"w": np.eye(8, dtype=np.float32)}
    )
    x = np.arange(-64, 256, dtype=np.float32).reshape(-1, 8)
    engine = propfan.build(model, device=device, precision="int8", calibration={"r": (0, 255)})
    np.testing.assert_allclose(engine.run({"x": x})["y"], x.clip(0), atol=0.3)


def test_the_convolution_that_decodes_boxes_is_not_quantised(device):
    model = parse_model(
        """g (float[N, 16, 4, 9] x) => (float[N, 16, 4, 9] bins, float[N, 1, 4, 9] sides) {
          bins = Conv(x, w)
          shares = Softmax<axis = 1>(bins)
          sides = Conv(shares, places)
        }""",
        {"w": random_array(16, 16, 1, 1) / 4, "places": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)},
    )
    inputs = {"x": random_array(2, 16, 4, 9)}
    bins, sides = propfan.build(model, device=device, precision="int8", samples=[inputs]).run(inputs).values()
    expected = np.average(np.indices(bins.shape)[1], axis=1, weights=np.exp(bins), keepdims=True)
    assert relative_error(sides, expected) < 1e-3


def test_explicit_ranges_saturate(device):
    model = dense_layers(1)
    engine = propfan.build(model, device=device, precision="int8", calibration={"x": 1.0})
    (inputs,) = rows(1)
    expected = oracle(model, {"x": inputs["x"].clip(-128 / 127, 1)})["y"]
    assert relative_error(engine.run(inputs)["y"], expected) < 1e-2


def test_a_tensor_without_a_scale_stays_in_floating_point(messages):
    model = dense_layers(1, 1)
    engine = propfan.build(model, device="reference", precision="int8", calibration={"x": (-4, 4), "gone": 1})
    assert any("1 of 2 products" in message and "'h0'" in message for message in messages)
    assert sum("int8" in layer.detail.split("->")[1] for layer in engine.layers) == 1


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", True), ("QInt8", False)])
@pytest.mark.parametrize("precision", ["model", "int8"])
def test_models_from_onnx_runtimes_quantiser(tmp_path, device, form, activations, per_channel, precision):
    model = quantised_by_onnx_runtime(tmp_path / "quantised.onnx", form, activations, per_channel)
    engine = propfan.build(model, device=device, precision=precision)
    assert error_of(engine, model, images(1, seed=2)[0]) < 1.5e-2


def test_samples_keep_wide_what_would_overflow(device, messages):
    model, samples = dense_layers(1, 3e4, 1e-3, 1), rows(2)
    engine = propfan.build(model, device=device, precision="fp16", samples=samples)
    assert error_of(engine, model, samples[0]) < TOLERANCES["fp16"]
    assert any(message.endswith("stay float32: 'h1'") for message in messages)


def test_only_the_products_beside_an_overflow_are_wide():
    model, samples = dense_layers(1, 3e4, 1e-3, 1), rows(2)
    engine = propfan.build(model, device="none", precision="fp16", samples=samples)
    assert list(product_types(engine).values()) == ["float16", "float32", "float32", "float16"]


def test_the_longest_pattern_wins():
    pins = {"dense*": "fp32", "*dense1": "fp16"}
    engine = propfan.build(dense_layers(1, 1, 1), device="none", precision="fp16", node_precisions=pins)
    assert product_types(engine) == {"dense0": "float32", "dense1": "float16", "dense2": "float32"}


def test_a_pin_does_not_reach_layers_that_only_share_constants():
    nodes, constants = [], {"half": np.float32(0.5), "one": np.float32(1), "root": np.float32(2**0.5)}
    for block, x, y in (("a", "x", "h"), ("b", "h", "y")):
        constants[f"{block}.w"] = random_array(8, 8)
        steps = ["MatMul {x} {b}.w", "Div {b}0 root", "Erf {b}1", "Add {b}2 one", "Mul {b}0 {b}3", "Mul {b}4 half"]
        for index, step in enumerate(steps):
            op_type, inputs = step.format(x=x, b=block).split(maxsplit=1)
            nodes.append(node(op_type, inputs, y if index == 5 else f"{block}{index}", name=f"{block}/{index}"))
    model = make_model(nodes, {"x": (np.float32, ["N", 8])}, {"y": (np.float32, ["N", 8])}, constants)
    engine = propfan.build(model, device="none", precision="fp16", node_precisions={"a/*": "fp32"})
    first, second = (layer for layer in engine.layers if "gelu" in layer.detail)
    assert "-> float32" in first.detail
    assert "-> float16" in second.detail
    assert sorted(second.sources) == [f"b/{index}" for index in range(1, 6)]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_pinned_nodes_are_not_quantised(precision):
    model, samples = residual_network(), images(1)
    engine = propfan.build(model, device="cpu", precision="int8", samples=samples, node_precisions={"*": precision})
    assert error_of(engine, model, samples[0]) < TOLERANCES.get(precision, 1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp16", "node_precisions": {"conv*": "fp32"}}, "dense0"),
        ({"precision": "fp16", "node_precisions": {"*": "int8"}}, "expected fp32"),
        ({"node_precisions": {"*": "fp16"}}, "the precision is model"),
        ({"precision": "fp8"}, "needs scales"),
        ({"precision": "int8", "calibration": {"x": (1, -1)}}, "ascending"),
        ({"precision": "int8", "calibration": {"x": "wide"}}, "low, high"),
    ],
)
def test_bad_options_are_explained(options, words):
    with pytest.raises(propfan.Error, match=words):
        propfan.build(dense_layers(1), device="none", **options)


def save_with_one_bad_scale(folder):
    model, samples = dense_layers(1, 1, 1, 1, 1), rows(2)
    save_case(folder, model, samples)
    ranges = {name: high - low for name, (low, high, _) in propfan.calibrate(model, samples, device="cpu").items()}
    propfan.write_calibration(
        folder / "ranges", {name: size * (8 if name == "h2" else 0.5) for name, size in ranges.items()}
    )
    return model, samples


INT8 = ("model.onnx", "--precision", "int8", "--calibration-cache", "ranges")


def test_verify_ranks_the_layer_where_error_enters(cli, tmp_path, device):
    save_with_one_bad_scale(tmp_path)
    report = cli("verify", *INT8, "--inputs", "samples/0.npz", "--layers", "--device", device, status=None).stdout
    worst, second = (line.split() for line in report.splitlines()[1:3])
    assert worst[2:] == ["h2", "dense2"]
    # The layers after it amplify its error a little, which counts as theirs.
    assert float(worst[0]) > 2 * float(second[0])


def test_max_error_widens_only_what_it_must(cli, tmp_path):
    model, samples = save_with_one_bad_scale(tmp_path)
    result = cli("build", *INT8, "--samples", "samples", "--max-error", 0.04, "-o", "engine", "--device", "cpu")
    assert re.findall(r"--pin '(.*?)'", result.stderr) == ["dense3=fp16"]
    assert error_of(propfan.load(tmp_path / "engine", device="cpu"), model, samples[0]) < 0.04


def test_max_error_goes_on_to_fp32(cli, tmp_path):
    model, samples = save_with_one_bad_scale(tmp_path)
    cli("build", *INT8, "--samples", "samples", "--max-error", 1e-5, "-o", "engine", "--device", "reference")
    assert error_of(propfan.load(tmp_path / "engine", device="cpu"), model, samples[0]) < 1e-5
    assert "--samples" in cli("build", *INT8, "--max-error", 0.1, "-o", "engine", status=2).stderr


def test_the_cpus_wide_arithmetic_hides_no_error_of_16_bits(cli, tmp_path):
    model, samples = dense_layers(1, 1, 1, 1), rows(2)
    for index in range(4):  # weights that bfloat16 holds exactly, so that only the arithmetic rounds
        weights = onnx.numpy_helper.to_array(model.graph.initializer[index])
        model.graph.initializer[index].CopyFrom(onnx.numpy_helper.from_array((weights * 32).round() / 32, f"w{index}"))
    save_case(tmp_path, model, samples)
    options = ("model.onnx", "--precision", "bf16", "--device", "cpu")
    cli("build", *options, "--samples", "samples", "--max-error", 3e-3, "-o", "engine")
    assert error_of(propfan.load(tmp_path / "engine", device="reference"), model, samples[0]) < 3e-3
    assert "--device reference" in cli("verify", *options).stderr


CASES = {
    "convolutions": lambda: (residual_network(), images(2)),
    "transformer": tiny_bert,
    "outlier": lambda: with_outlier(dense_layers(1, 1), rows(2)),
    "overflow": lambda: (dense_layers(1, 3e4, 1e-3, 1), rows(2)),
}


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
@pytest.mark.parametrize("case", CASES)
def test_an_exported_model_gives_the_engines_results(cli, tmp_path, case, precision):
    model, samples = CASES[case]()
    save_case(tmp_path, model, samples)
    result = cli("export", "model.onnx", "--precision", precision, "--samples", "samples", "-o", "exported.onnx")
    assert "floating point" not in result.stderr
    exported = onnx.load(tmp_path / "exported.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert ("Cast" if precision == "fp16" else "QuantizeLinear") in [node.op_type for node in exported.graph.node]
    engine = propfan.build(model, device="reference", precision=precision, samples=samples)
    assert error_of(engine, exported, samples[0]) < TOLERANCES[precision] / 2
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # else its sums saturate without VNNI
    (optimised,) = onnxruntime.InferenceSession(tmp_path / "exported.onnx", options).run(None, samples[0])
    assert relative_error(optimised, *engine.run(samples[0]).values()) < TOLERANCES[precision]


def bottlenecks(norms):
    """Two residual blocks of 1x1 convolutions. A ReLU's result is read by a convolution and by a sum."""
    steps, constants = [], {}
    for index, source in enumerate(["x", "r0", "r1", "r2", "r3", "r4"]):
        constants[f"w{index}"] = np.random.default_rng(index).standard_normal((16, 16, 1, 1), np.float32) / 4
        constants[f"b{index}"] = np.linspace(-0.5, 0.5, 16, dtype=np.float32)
        steps.append(f"c{index} = Conv({source}, w{index}{f', b{index}' if index % 2 else ''})")
        steps.append(f"n{index} = BatchNormalization(c{index}, gain, b{index}, b0, gain)" if norms else "")
        made = f"{'n' if norms else 'c'}{index}"
        if index in (2, 4):
            steps.append(f"s{index} = Add({made}, r{index - 2})")
            made = f"s{index}"
        steps.append(f"{'y' if index == 5 else f'r{index}'} = Relu({made})")
    constants["gain"] = np.linspace(0.5, 2, 16, dtype=np.float32)
    return parse_model(f"g (float[N, 16, 12, 12] x) => (float[N, 16, 12, 12] y) {{ {' '.join(steps)} }}", constants)


@pytest.mark.parametrize("norms", [False, True])
def test_an_export_keeps_all_codes_of_a_relu_without_zero_points(cli, tmp_path, norms):
    model, samples = bottlenecks(norms), images(2)
    save_case(tmp_path, model, samples)
    cli("export", "model.onnx", "--precision", "int8", "--samples", "samples", "-o", "exported.onnx")
    exported = onnx.load(tmp_path / "exported.onnx")
    onnx.checker.check_model(exported, full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in exported.graph.initializer}
    assert not any(constants[step.input[2]].any() for step in exported.graph.node if "Linear" in step.op_type)
    assert [step.op_type for step in exported.graph.node].count("Relu") == 1
    engine = propfan.build(model, device="cpu", precision="int8", samples=samples)
    # The engine rounds its weights after it has folded the norms into them, so that a few codes differ.
    assert error_of(engine, exported, samples[0]) < error_of(engine, model, samples[0]) * (1 if norms else 0.3)


@pytest.mark.parametrize(
    ("steps", "shape"),
    [
        ("p = MaxPool<kernel_shape = [2, 2]>(r) y = Conv(p, w)", (16, 16, 1, 1)),
        ("p = GlobalAveragePool(r) f = Flatten(p) y = Gemm<transB = 1, alpha = 0.5>(f, w)", (5, 16)),
        ("y = MatMul(r, w)", (12, 7)),
    ],
)
def test_an_export_keeps_all_codes_of_a_relu_that_no_bias_precedes(cli, tmp_path, steps, shape):
    axes = "a, b" if "Gemm" in steps else "a, b, c, d"
    graph = f"g (float[N, 16, 12, 12] x) => (float[{axes}] y) {{ r = Relu(x) {steps} }}"
    model, samples = parse_model(graph, {"w": random_array(*shape)}), images(1)
    save_case(tmp_path, model, samples)
    cli("export", "model.onnx", "--precision", "int8", "--samples", "samples", "-o", "exported.onnx")
    engine = propfan.build(model, device="cpu", precision="int8", samples=samples)
    exported = onnx.load(tmp_path / "exported.onnx")
    assert error_of(engine, exported, samples[0]) < 0.3 * error_of(engine, model, samples[0])


def test_export_refuses_what_onnx_cannot_say(cli, tmp_path):
    model = dense_layers(1)
    model.opset_import[0].version = 17
    save_case(tmp_path, model, rows(1))
    export = ("export", "model.onnx", "--samples", "samples", "-o", "exported.onnx")
    assert "opset 19" in cli(*export, "--precision", "fp8", status=1).stderr
    assert "expected fp16" in cli(*export, status=2).stderr
    assert not (tmp_path / "exported.onnx").exists()


def test_a_cast_to_bytes_is_no_quantisation():
    body = "f = Cast<to = 1>(x)  p = MatMul(f, w)  c = Cast<to = 2>(p)  y = Max(c, least)"
    constants = {"w": random_array(8, 8), "least": np.uint8(3)}
    model = parse_model(f"g (uint8[2, 8] x) => (uint8[2, 8] y) {{ {body} }}", constants)
    with pytest.raises(propfan.Error, match="needs scales"):
        propfan.build(model, device="none", precision="int8")
