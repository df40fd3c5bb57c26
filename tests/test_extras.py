"""Paddle models and TensorRT plans, with and without the packages that they need."""

import importlib.util
import sys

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


@pytest.mark.slow
def test_tensorrt():
    run_tests_with("tensorrt")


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
