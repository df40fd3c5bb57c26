"""Inputs and outputs in other types and layouts than the model's."""

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array
from support.precision import in_layout

CONV = parse_model(
    "g (float[batch, 3, height, 6] image) => (y) { c = Conv<pads = [1, 1, 1, 1]>(image, w) y = Relu(c) }",
    constants={"w": random_array(4, 3, 3, 3)},
)
COPY = parse_model("g (float[batch, 3, 2, 2] x) => (y) { y = Identity(x) }")
LOOKUP = parse_model(
    "g (int64[n] ids) => (y, z) { y = Gather(w, ids) z = Neg(ids) }", constants={"w": random_array(9, 2)}
)
FRAME = "uint8,layout:nhwc,order:bgr,scale:1/255,mean:0.4:0.5:0.6,std:0.2:0.25:0.3"


def frames(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def normalised(bgr):
    return ((bgr[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]).astype(np.float32).transpose(0, 3, 1, 2)


def test_frames_are_normalised_in_one_layer(device):
    io = {"image": FRAME, "y": "layout:nhwc"}
    engine = propfan.load(
        propfan.build(CONV, device=device, io=io, shapes={"image": (2, 3, 5, 6)}).to_bytes(), device=device
    )
    (image,), (y,) = engine.inputs, engine.outputs
    assert (image.dtype, image.shape, image.range[1]) == (np.uint8, ("batch", "height", 6, 3), (2, 5, 6, 3))
    assert image.format.startswith("uint8,layout:nhwc,order:bgr,scale:0.0039") and y.shape[3] == 4
    for shape in ((2, 5, 6, 3), (1, 9, 6, 3)):
        expected = oracle(CONV, {"image": normalised(frames(*shape))})["y"]
        assert_close(engine.run({"image": frames(*shape)}), {"y": expected.transpose(0, 2, 3, 1)})
    if device != "reference":
        assert [layer.kind for layer in engine.layers] == ["Fused", "Conv"]


def test_a_pitch_skips_the_end_of_each_row(device):
    padded = frames(2, 5, 32)
    engine = propfan.build(CONV, device=device, io={"image": FRAME + ",pitch:32"}, samples=[{"image": padded}])
    assert engine.inputs[0].range == ((2, 5, 32),) * 3
    expected = oracle(CONV, {"image": normalised(padded[..., :18].reshape(2, 5, 6, 3))})
    assert_close(engine.run({"image": padded}), expected)


def test_channels_come_in_blocks(cli, tmp_path, device):
    onnx.save(CONV, tmp_path / "model.onnx")
    given = random_array(2, 2, 5, 6, 2)
    given[:, 1, :, :, 1] = np.nan
    given.tofile(tmp_path / "image.raw")
    io = ("--io", "image=layout:nchw2", "--io", "y=layout:nchw32", "--shape", "image=2x3x5x6", "--device", device)
    cli("run", "model.onnx", *io, "--input", "image=image.raw", "--outputs", "y.npz")
    expected = oracle(CONV, {"image": np.moveaxis(given, -1, 2).reshape(2, 4, 5, 6)[:, :3]})["y"]
    assert_close(dict(np.load(tmp_path / "y.npz")), {"y": in_layout(expected, "nchw32")})


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_an_output_is_converted_by_the_inverse(device, precision):
    given = frames(4, 2, 2, 3)
    engine = propfan.build(COPY, device=device, precision=precision, io={"x": FRAME, "y": FRAME})
    np.testing.assert_array_equal(engine.run({"x": given})["y"], given)


def test_an_integer_output_is_rounded_and_clamped(device):
    x = np.resize(np.float32([-200, -1.5, 0.4, 0.6, 126.7, 1e9]), (1, 3, 2, 2))
    y = propfan.build(COPY, device=device, io={"y": np.int8}).run({"x": x})["y"]
    assert y.dtype == np.int8 and y.ravel()[:6].tolist() == [-128, -2, 0, 1, 127, 127]


def test_a_model_with_channels_last_keeps_them_there():
    model = parse_model("g (float[n, 8, 8, 3] x) => (y) { y = Identity(x) }")
    given = frames(1, 8, 8, 3)
    y = propfan.build(model, device="cpu", io={"x": "uint8,order:bgr,mean:1:2:3"}).run({"x": given})["y"]
    np.testing.assert_array_equal(y, given[..., ::-1] - np.float32([1, 2, 3]))


def test_an_integer_input_can_be_narrower(device):
    ids = np.int32([8, 0, 3])
    outputs = propfan.build(LOOKUP, device=device, io={"ids": "int32"}).run({"ids": ids})
    assert_close(outputs, oracle(LOOKUP, {"ids": ids.astype(np.int64)}))


@pytest.mark.parametrize(
    ("model", "io", "message"),
    [
        (CONV, {"picture": "uint8"}, "inputs and outputs are 'image', 'y'"),
        (CONV, {"image": "uint8,colour:red"}, "one of layout:"),
        (CONV, {"image": "layout:hwc"}, "layout:nchw or layout:nhwc"),
        (CONV, {"image": "layout:nchw0"}, "as in layout:nchw4"),
        (CONV, {"image": "layout:nchw65"}, "2 to 64 channels"),
        (CONV, {"image": "layout:nchw4,pitch:128"}, "exclude a pitch"),
        (LOOKUP, {"y": "layout:nchw4"}, "3 axes or more"),
        (CONV, {"image": "scale:1/x"}, "expected a number, got 'x'"),
        (CONV, {"image": "scale:1/0"}, "must be finite"),
        (CONV, {"image": "scale:2,scale:3"}, "given twice"),
        (CONV, {"image": "mean:1:2"}, "3 channels, but 2 numbers"),
        (CONV, {"image": "int64"}, "an integer of 8 or 16"),
        (CONV, {"image": "uint8,layout:nhwc,pitch:17"}, "at least a row's 18 bytes"),
        (CONV, {"y": "pitch:64"}, "only an input"),
        (CONV, {"y": "order:bgr"}, "needs 3 channels, but axis 1 has 4"),
        (LOOKUP, {"z": "int32"}, "cannot be int32"),
        (LOOKUP, {"ids": "scale:2"}, "needs a floating-point tensor"),
        (LOOKUP, {"y": "layout:nhwc"}, "3 axes or more"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(model, io, message):
    with pytest.raises(propfan.Error, match=message) as caught:
        propfan.build(model, device="none", io=io)
    assert caught.value.code == "invalid_argument"


@pytest.mark.parametrize("pitch", [0, 32])
def test_frames_on_the_command_line(cli, tmp_path, pitch):
    onnx.save(CONV, tmp_path / "model.onnx")
    given = frames(1, 5, pitch) if pitch else frames(1, 5, 6, 3)
    given.tofile(tmp_path / "frame.raw")
    io = ("--io", f"image={FRAME},pitch:{pitch}", "--shape", "image=1x3x5x6", "--device", "cpu")
    cli("run", "model.onnx", *io, "--input", "image=frame.raw", "--outputs", "y.npz")
    expected = oracle(CONV, {"image": normalised(given.reshape(5, -1)[:, :18].reshape(1, 5, 6, 3))})
    assert_close(dict(np.load(tmp_path / "y.npz")), expected)
    assert "as uint8,layout:nhwc" in cli("inspect", "model.onnx", *io).stdout
