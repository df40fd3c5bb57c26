"""The page of `propfan profile --html`, in Firefox."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support import make_model, node


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    prefix = Path(os.environ["FIREFOX_PREFIX"])
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("--headless")
    # It opens files only.
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    variables = os.environ | {"LD_LIBRARY_PATH": str(prefix / "lib"), "HOME": str(tmp_path_factory.mktemp("home"))}
    service = webdriver.FirefoxService(str(prefix / "bin/geckodriver"), env=variables)
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1300, 1000)
        yield driver


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a model's page, and returns its layers."""

    def run(*arguments):
        report = json.loads(cli("profile", *arguments, "--html", "page.html", "--json").stdout)
        browser.get((tmp_path / "page.html").as_uri())
        return report["layers"]

    return run


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def each(browser, selector, expression):
    return browser.execute_script(f"return [...document.querySelectorAll('{selector}')].map(e => {expression})")


def rows(browser):
    return each(browser, ".layer:not([hidden])", "[...e.cells].map(cell => cell.textContent)")


@pytest.mark.parametrize(("model", "kind"), [("bert", "Attention"), ("resnet50", "Conv")])
def test_the_page_shows_the_profile(browser, show, model, kind):
    layers = show(Path(os.environ["MODEL_FOLDER"], f"{model}.onnx"), "--runs", "3")
    expected = [[str(index), layer["kind"], layer["type"], layer["tactic"]] for index, layer in enumerate(layers)]
    assert [[row[0], row[1], row[3], row[4]] for row in rows(browser)] == expected

    times = np.array([layer["ms"] for layer in layers])
    widths = each(browser, "#timeline .mark", "e.getBoundingClientRect().width")
    assert widths == pytest.approx(times / times.sum() * find(browser, "#timeline")[0].rect["width"], abs=1)
    blocks = [block for layer in layers for block in layer["scratch"]]
    scale = find(browser, "#memory")[0].rect["height"] / max(block["offset"] + block["bytes"] for block in blocks)
    heights = each(browser, "#memory .mark", "e.getBoundingClientRect().height")
    assert heights == pytest.approx([block["bytes"] * scale for block in blocks], abs=1)

    slowest = int(times.argmax())
    find(browser, "#timeline .mark")[slowest].click()
    assert each(browser, ".more li", "e.textContent")[: len(layers[slowest]["sources"])] == layers[slowest]["sources"]
    next(button for button in find(browser, "th button") if button.text == "Time").click()
    assert rows(browser)[0][0] == str(slowest)
    next(button for button in find(browser, "#groups button") if button.text.startswith(kind)).click()
    assert [row[1] for row in rows(browser)] == [kind for layer in layers if layer["kind"] == kind]
    find(browser, "#groupings [value=tactic]")[0].click()
    assert set(each(browser, "#groups button", "e.title")) == {layer["tactic"] for layer in layers}
    find(browser, "#search")[0].send_keys("no such node")
    assert rows(browser) == []


def test_model_text_stays_text(browser, show, tmp_path):
    name = '</script><img src=x onerror="document.title=1"><!-- &amp;'
    model = make_model([node("Relu", [name], "y", name=name)], {name: np.ones(3, np.float32)}, ["y"])
    onnx.save(model, tmp_path / "<i>.onnx")
    show("<i>.onnx")
    find(browser, "#timeline .mark")[0].click()
    assert browser.title.startswith("<i>.onnx") and find(browser, "h1")[0].text == "<i>.onnx"
    for place in ("#facts", "#slowest", ".layer", ".more", "#tip"):
        assert name in each(browser, place, "e.textContent")[0]
    assert find(browser, "img, i") == []


def test_a_model_with_no_layers(browser, show, tmp_path):
    onnx.save(make_model([node("Identity", "x", "y")], {"x": np.ones(3, np.float32)}, ["y"]), tmp_path / "m.onnx")
    assert show("m.onnx") == []
    text = find(browser, "main")[0].text
    assert "no scratch memory" in text and "Tactic" in text and "NaN" not in text
