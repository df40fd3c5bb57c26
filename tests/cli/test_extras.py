"""Paddle models with and without the packages that they need, and TensorRT plans without theirs."""

import importlib.util
import os
import subprocess
import sys
import time

import pytest

import propfan
from support import ROOT
from support.packages import run_tests_with

PIR = b'{"base_code":{"magic":"pir"}}'


@pytest.mark.slow
def test_paddle():
    run_tests_with("paddle", "tests/packages/paddle_cases.py", "-k", "not int8")


@pytest.mark.slow
def test_quantised_paddle():
    run_tests_with("paddle_int8", "tests/packages/paddle_cases.py", "-k", "int8")


@pytest.mark.parametrize(
    ("arguments", "code", "mentions"),
    [
        (["missing.pdmodel"], "io", "missing.pdmodel"),
        ([PIR], "invalid_argument", "params"),
        ([PIR, "missing.pdiparams"], "io", "missing.pdiparams"),
        ([b'{"other": 1}', b""], "invalid_model", "neither"),
        ([PIR[:-1], b""], "invalid_model", "model is cut off"),
        ([b"\n\x7f", b""], "invalid_model", "model is cut off"),
        ([PIR, b"<html>Not found</html>"], "invalid_model", "pdiparams file is cut off or damaged"),
        ([PIR[:-1] + b',"ops":[{"#":"p","A":[0,1,0,"w"]}]}', b""], "invalid_model", "1 weights"),
        ([3], "invalid_argument", "model"),
    ],
)
def test_what_is_no_paddle_model_is_refused(arguments, code, mentions):
    with pytest.raises(propfan.Error, match=mentions) as caught:
        propfan.from_paddle(*arguments)
    assert caught.value.code == code


def test_a_crash_of_the_converter_is_no_missing_package(cli, tmp_path):
    (tmp_path / "model.json").write_bytes(PIR)
    (tmp_path / "python").write_text("#!/bin/sh\nkill -KILL $$\n")
    (tmp_path / "python").chmod(0o755)
    result = cli("build", "model.json", "-o", "out", status=2, env={"PROPFAN_PYTHON": "./python"})
    assert "ended by signal 9" in result.stderr


@pytest.mark.skipif(any(map(importlib.util.find_spec, ["paddle2onnx", "tensorrt_rtx_bindings"])), reason="installed")
@pytest.mark.parametrize("python", [sys.executable, "missing"], ids=["package", "python"])
def test_a_missing_package_is_named(python, cli, tmp_path):
    (tmp_path / "model.json").write_bytes(PIR)
    (tmp_path / "model.pdiparams").touch()
    plan = ["export", ROOT / "tests/data/tiny_resnet.dynamo.onnx", "--tensorrt-plan"]
    for extra, command in {"paddle": ["build", "model.json"], "tensorrt": plan}.items():
        assert f"propfan[{extra}]" in cli(*command, "-o", "out", status=2, env={"PROPFAN_PYTHON": python}).stderr
        assert not (tmp_path / "out").exists()


STAND_IN = """
import os, pathlib, signal, tempfile

def export(model, params, opset_version):
    content = pathlib.Path(model).read_bytes()
    assert os.path.realpath(model).startswith("/memfd:")
    pathlib.Path(tempfile.mkdtemp(), "copy").write_bytes(content)
    if os.environ["ENDING"] == "killed":
        os.killpg(0, signal.SIGKILL)
    return content if os.environ["ENDING"] == "converted" else os._exit(1)
"""


@pytest.mark.parametrize(("ending", "status"), [("converted", 0), ("failed", 1), ("killed", -9)])
def test_a_conversion_leaves_nothing_behind(tmp_path, ending, status):
    (tmp_path / "paddle2onnx.py").write_text(STAND_IN)
    (tmp_path / "paddle2onnx-2.0.dist-info").mkdir()
    (tmp_path / "paddle2onnx-2.0.dist-info/METADATA").write_text("Name: paddle2onnx\nVersion: 2.0\n")
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-c", f"import propfan; assert propfan.from_paddle({PIR}, b'') == {PIR}"]
    variables = os.environ | {"TMPDIR": str(temporary), "ENDING": ending}
    result = subprocess.run(
        command, cwd=tmp_path, env=variables, start_new_session=True, capture_output=True, text=True
    )
    assert result.returncode == status and (ending != "failed" or "could not convert" in result.stderr), result.stderr
    deadline = time.monotonic() + 30
    while ending == "killed" and os.listdir(temporary) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert os.listdir(temporary) == []
