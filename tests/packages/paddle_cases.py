"""Models that Paddle saved, against its own results. The tests named "int8" need paddle2onnx 1, and the others 2."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, relative_error
from support.packages import run


def saved_by_paddle(folder, pir):
    run(
        sys.executable,
        Path(__file__).with_name("paddle_model.py"),
        folder,
        env=os.environ | {"FLAGS_enable_pir_api": pir},
    )
    return folder / "inference"


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return saved_by_paddle(tmp_path_factory.mktemp("new"), "1") / "model.json"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return saved_by_paddle(tmp_path_factory.mktemp("old"), "0") / "model.pdmodel"


def results(engine, model):
    data = np.load(model.with_suffix(".npz"))
    (logits,) = engine.run({"image": data["image"]}).values()
    return logits, data["logits"]


def test_a_file_builds_from_python(new):
    assert_close(*results(propfan.build(new), new))


def test_buffers_build_from_python(old):
    converted = propfan.from_paddle(old.read_bytes(), memoryview(old.with_suffix(".pdiparams").read_bytes()))
    assert_close(*results(propfan.build(converted), old))


def test_a_file_builds_from_the_command_line(old, cli, tmp_path):
    before = sorted(old.parent.iterdir())
    cli("build", old, "-o", "model.engine", "--max-batch-size", 4)
    assert_close(*results(propfan.load(tmp_path / "model.engine"), old))
    assert sorted(old.parent.iterdir()) == before


def test_other_commands_take_it_too(new, cli):
    assert "supports the whole model" in cli("capability", new).stdout
    cli("verify", new, "--precision", "fp16", "--layers")


def test_weights_that_are_cut_off_anywhere_are_an_error(new, old):
    for model in (new, old):
        program, weights = model.read_bytes(), model.with_suffix(".pdiparams").read_bytes()
        for size in [*range(400), len(weights) // 2, len(weights) - 1]:  # some fall between two tensors
            with pytest.raises(propfan.Error, match=r"pdiparams file (is cut off|holds)"):
                propfan.from_paddle(program, weights[:size])
        with pytest.raises(propfan.Error, match="model is cut off"):
            propfan.from_paddle(program[:1000], weights)


def test_a_quantised_model_says_which_converter_it_needs(old, cli):
    assert "propfan[paddle-int8]" in cli("build", old.with_stem("int8"), "-o", "engine", status=1).stderr


def test_int8_scales_are_carried_over(old):
    model = old.with_stem("int8")
    converted = propfan.from_paddle(model)
    graph = onnx.load_from_string(converted).graph
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    (first,) = (node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "image")
    greatest = np.abs(np.load(model.with_suffix(".npz"))["image"]).max()
    assert onnx.numpy_helper.to_array(constants[first.input[1]]).item() == pytest.approx(greatest / 127)
    engine = propfan.build(converted, device="cpu")
    assert relative_error(*results(engine, model)) < 0.02
    assert any("Conv in int8" in layer.detail for layer in engine.layers)


def test_int8_from_the_command_line(old, cli):
    assert "Conv in int8" in cli("inspect", old.with_stem("int8"), "--layers", "--device", "cpu").stdout
