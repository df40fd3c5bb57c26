"""The memory plan in `propfan profile`, and its page. tests/packages/browser_cases.py opens that in a browser."""

import itertools
import json
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from devtool import environment
from support import ROOT, make_model, node, random_array
from support.packages import python_with, run, run_tests_with
from support.sandbox import sandbox


@pytest.mark.parametrize(("name", "size"), [("tiny_bert", "3x17"), ("tiny_resnet", "3")])
def test_the_memory_plan_fills_the_scratch_memory_with_no_overlap(cli, device, name, size):
    data = ROOT / "tests/data"
    inputs = data / f"{name}.{size}.inputs.npz"
    cli("build", data / f"{name}.dynamo.onnx", "--samples", inputs, "--device", device, "-o", "engine")
    layers = json.loads(cli("profile", "engine", "--device", device, "--runs", "1", "--json").stdout)["layers"]
    blocks = [block | {"first": index} for index, layer in enumerate(layers) for block in layer["scratch"]]
    assert all((block["last_layer"] == block["first"]) == block["is_workspace"] for block in blocks)
    for a, b in itertools.combinations(blocks, 2):
        if b["first"] <= a["last_layer"]:
            assert a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]
    needed = json.loads(cli("inspect", "engine", "--device", device, "--json").stdout)["scratch_bytes"]
    assert 0 <= needed - max(block["offset"] + block["bytes"] for block in blocks) < 256


def test_a_tensor_lives_until_its_last_reader(cli, tmp_path):
    nodes = [node("MatMul", pair, result) for pair, result in [("x x", "a"), ("a x", "b"), ("b x", "c"), ("c a", "y")]]
    onnx.save(make_model(nodes, {"x": random_array(8, 8)}, ["y"]), tmp_path / "model.onnx")
    layers = json.loads(cli("profile", "model.onnx", "--device", "reference", "--json").stdout)["layers"]
    plan = [[(block["bytes"], block["last_layer"]) for block in layer["scratch"]] for layer in layers]
    assert plan == [[(256, 3)], [(256, 2)], [(256, 3)], []]
    assert {layer["type"] for layer in layers} == {"float32"}


def test_the_page_stands_alone_and_keeps_model_text_inside_its_data(cli, tmp_path):
    name = "</script><b>{{data}}<!-- & \u2028"
    onnx.save(make_model([node("Relu", [name], "y", name=name)], {name: np.ones(3, "f")}, ["y"]), tmp_path / "m.onnx")
    printed = json.loads(cli("profile", "m.onnx", "--html", "page.html", "--json").stdout)
    page = (tmp_path / "page.html").read_text()
    data = json.loads(re.search(r'(?s)<script id="data"[^>]*>(.*?)</script>', page)[1])
    assert data["layers"] == printed["layers"]
    assert (data["layers"][0]["sources"], data["inputs"]) == ([name], [[name, "float32 3"]])

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page)
    assert tags.count("script") == 2 and not {"b", "src", "href"} & set(tags)
    assert "would replace" in cli("profile", "m.onnx", "--html", "m.onnx", status=2).stderr


EXPORT = """
import sys, pathlib
from bench import export, models
for name in ("bert", "resnet50"):
    export.export(models.create(name, False), name, "torchscript", pathlib.Path(sys.argv[1], name + ".onnx"))
"""


@pytest.mark.slow
def test_in_a_browser(monkeypatch, tmp_path):
    run(python_with("torch"), "-c", EXPORT, tmp_path, cwd=ROOT)
    firefox = environment.ensure_conda_packages("browser", "tests/packages/browser-conda.txt")
    monkeypatch.setenv("FIREFOX_PREFIX", str(firefox))
    monkeypatch.setenv("MODEL_FOLDER", str(tmp_path))
    run_tests_with("browser", start=sandbox())
