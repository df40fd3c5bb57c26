"""An input that has an initializer is a constant, unless the build names it."""

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, parse_model

X, BIAS, OTHER = np.float32([[1, 2, 3]]), np.float32([10, 20, 30]), np.float32([5, 5, 5])
MODEL = parse_model(
    "g (float[3] bias, float[n, 3] x, float gain) => (float[n, 3] y) { s = Mul(x, gain)  y = Add(s, bias) }",
    {"bias": BIAS, "gain": np.float32(2)},
)


@pytest.mark.parametrize(
    "options",
    [{"shapes": {"bias": (3,)}}, {"profiles": [{"shapes": {"bias": (3,)}}]}, {"samples": [{"x": X, "bias": OTHER}]}],
)
def test_an_input_that_is_named_may_be_fed_or_left_out(device, options):
    built = propfan.build(MODEL, device=device, **options)
    for engine in (built, propfan.load(built.to_bytes(), device=device)):
        assert [(port.name, port.has_default) for port in engine.inputs] == [("x", False), ("bias", True)]
        assert_close(engine.run({"x": X, "bias": OTHER})["y"], 2 * X + OTHER)
        assert_close(engine.run({"x": X})["y"], 2 * X + BIAS)
        assert engine.output_shapes({"x": (4, 3)}) == {"y": (4, 3)}


def test_one_that_is_not_named_says_how_to_feed_it():
    engine = propfan.load(propfan.build(MODEL, device="none").to_bytes(), device="cpu")
    assert [port.name for port in engine.inputs] == ["x"]
    with pytest.raises(propfan.Error, match=r"'bias' has a default.*give the build its shape"):
        engine.run({"x": X, "bias": OTHER})


def test_on_the_command_line(cli, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.savez(tmp_path / "both.npz", x=X, bias=OTHER)
    np.savez(tmp_path / "one.npz", x=X)
    cli("build", "m.onnx", "--shape", "bias=3", "-o", "m.engine")
    for model in (["m.onnx", "--shape", "bias=3"], ["m.engine"]):
        for inputs, bias in (("both.npz", OTHER), ("one.npz", BIAS)):
            cli("run", *model, "--inputs", inputs, "--outputs", "out.npz")
            assert_close(np.load(tmp_path / "out.npz")["y"], 2 * X + bias)
