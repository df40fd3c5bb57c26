"""A model's names can neither steer a terminal nor lead out of the folder that an .npz is unpacked in."""

import json
import os
import urllib.parse

import numpy as np
import onnx
import pytest

import propfan
from support import assert_close, make_model, node

HOSTILE = "\x1b[2J\x9b1m\x07\r\u202eend"
SHOWN = r"\x1b[2J\x9b1m\x07\r\u202eend"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_with(*outputs, op_type="Neg"):
    nodes = [node(op_type, [f"x{HOSTILE}"], [name], name=name) for name in outputs]
    port = np.float32, [HOSTILE]
    return make_model(nodes, {f"x{HOSTILE}": port}, dict.fromkeys(outputs, port))


@pytest.mark.parametrize(
    ("op_type", "command", "status"),
    [
        ("Neg", "run m.onnx", 0),
        ("Neg", "run m.onnx --shape z=1", 2),
        ("Neg", "verify m.onnx --layers --precision fp16", 0),
        ("Neg", "inspect m.onnx --layers", 0),
        ("Neg", "profile m.onnx", 0),
        ("Neg", "trtexec --onnx=m.onnx --duration=0 --dumpOutput --dumpProfile --dumpLayerInfo --verbose", 0),
        (HOSTILE, "run m.onnx", 1),
        (HOSTILE, "capability m.onnx", 1),
    ],
    ids=lambda value: ascii(value),
)
def test_commands_write_control_characters_out(cli, op_type, command, status):
    onnx.save(model_with(HOSTILE, op_type=op_type), "m.onnx")
    result = cli(*command.split(), status=status)
    text = result.stdout + result.stderr
    assert SHOWN in text and text.replace("\n", "").isprintable()


def test_a_name_cannot_add_a_row_to_a_table_and_plain_ones_stay(cli):
    onnx.save(model_with("two\nlines", 'é "a\\b"'), "m.onnx")
    rows = cli("run", "m.onnx").stdout.splitlines()
    assert [row.split("  ")[0] for row in rows] == [r"two\nlines", 'é "a\\b"']


def test_json_keeps_a_name_whole(cli):
    onnx.save(model_with(HOSTILE), "m.onnx")
    text = cli("inspect", "m.onnx", "--json").stdout
    assert text.replace("\n", "").isprintable() and json.loads(text)["outputs"][0]["name"] == HOSTILE


def test_errors_and_messages_in_python(messages):
    engine = propfan.build(model_with("y"), device="reference")
    assert any(SHOWN in message for message in messages)
    for inputs in ({}, {f"x{HOSTILE}": object()}):
        with pytest.raises(propfan.Error) as error:
            engine.run(inputs)
        assert SHOWN in str(error.value)


def test_an_npz_has_no_member_that_leads_out(cli):
    unsafe = ["../../up", "a/../../b", "..\\back", "/root/100%", "C:\\drive", "nul\0tail", HOSTILE]
    plain = ["scope/y:0", "a..b", "50%"]
    onnx.save(model_with(*unsafe, *plain), "m.onnx")
    x = np.float32([1, 2])
    np.save("x.npy", x)
    assert "'..%2F..%2Fup'" in cli("run", "m.onnx", "--inputs", "x.npy", "--outputs", "out.npz").stderr
    arrays = dict(np.load("out.npz"))
    encoded = list(arrays)[: len(unsafe)]
    assert all(name.isprintable() and "/" not in name and "\\" not in name for name in encoded)
    assert list(map(urllib.parse.unquote, encoded)) == unsafe
    assert_close(arrays, dict.fromkeys(encoded + plain, -x))
    assert "PASSED: 10 of 10" in cli("verify", "m.onnx", "--inputs", "x.npy", "--outputs", "out.npz").stdout


def test_two_names_never_become_one(cli):
    onnx.save(model_with("/y", "%2Fy"), "m.onnx")
    assert "write to a folder" in cli("run", "m.onnx", "--outputs", "out.npz", status=2).stderr
    assert not os.path.exists("out.npz")
