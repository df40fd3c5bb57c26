"""Runs the code samples of the README and the manual, on small models with the names that the pages use."""

import os
import re
import shutil
import sys

import numpy as np
import onnx
import pytest

import propfan
from support import BUILD, ROOT, decoders, manual, parse_model, random_array
from support.packages import python_with, run, variables_of
from support.sandbox import sandbox

PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
SAMPLES = [sample for page in PAGES for sample in manual.read_samples(page)]
CPP = [sample for sample in SAMPLES if sample.language == "cpp"]

CLASSIFIER = """g (float[batch, 3, 224, 224] image) => (float[batch, 10] logits) {
    a = Conv<strides = [16, 16]>(image, first)  b = Relu(a)  c = Conv(b, second)
    d = GlobalAveragePool(c)  e = Flatten(d)  logits = MatMul(e, head)
}"""
CLASSIFIER_WEIGHTS = {"first": (16, 3, 3, 3), "second": (16, 16, 1, 1), "head": (16, 10)}
OTHER_MODELS = {
    "decoder": """g (int64[1, 1] input_ids, float[1, 1] encoder_hidden_states, float[1, T] past)
                  => (float[1, 1] logits, float[1, U] present) {
        new = Cast<to = 1>(input_ids)  present = Concat<axis = 1>(past, new)
        sum = ReduceSum(present)  logits = Add(sum, encoder_hidden_states)
    }""",
    "detector": "g (float[N, 4] x) => (float[N, 4] boxes) { y = Relu(x)  boxes = vendor.Decode(y) }",
    "quantile": "g (float[N, 4] x) => (float[N] y) { y = example.Quantile(x) }",
}


def bert_with_all_tokens():
    model = onnx.load(ROOT / "tests/data/tiny_bert.dynamo.onnx")
    (table,) = (tensor for tensor in model.graph.initializer if "word_embeddings" in tensor.name)
    rows = np.resize(onnx.numpy_helper.to_array(table), (30522, table.dims[1]))
    table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))
    del model.graph.value_info[:]
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    onnx.save(bert_with_all_tokens(), folder / "bert.onnx")
    shutil.copy(ROOT / "tests/data/tiny_bert.3x17.inputs.npz", folder / "in.npz")
    weights = {name: random_array(*shape, seed=1) / 4 for name, shape in CLASSIFIER_WEIGHTS.items()}
    onnx.save(parse_model(CLASSIFIER, weights), folder / "model.onnx")
    for name, text in OTHER_MODELS.items():
        onnx.save(parse_model(text, opset={"": 21, "vendor": 1, "example": 1}), folder / f"{name}.onnx")
    onnx.save(decoders.concat(), folder / "chat.onnx")
    (folder / "samples").mkdir()
    for seed, name in enumerate(["inputs", "samples/0", "samples/1"]):
        np.savez(folder / name, image=random_array(1, 3, 224, 224, seed=seed))
    (folder / "calibration.json").write_text('{"image": [-3.0, 3.0]}')  # as ONNX Runtime writes it
    for name in ("bert", "model"):
        propfan.build(folder / f"{name}.onnx", device="none").save(folder / f"{name}.engine")
    for target in (ROOT / "examples", ROOT / "include"):
        (folder / target.name).symlink_to(target)
    (folder / "build").symlink_to(BUILD)
    return folder


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files, tmp_path / "page", symlinks=True)


def scripts():
    """A page's samples run together, apart from those with other needs."""
    groups = {}
    for sample in SAMPLES:
        if sample.language != "cpp":
            groups.setdefault((sample.page, sample.needs), []).append(sample)
    for (page, needs), samples in groups.items():
        marks = [pytest.mark.gpu] if needs == "gpu" else [] if page == "README.md" and not needs else [pytest.mark.slow]
        yield pytest.param(samples, needs, id=f"{page} {needs}".strip(), marks=marks)


@pytest.mark.parametrize(("samples", "needs"), list(scripts()))
def test_python_and_shell_samples(samples, needs, folder):
    if needs == "gpu":
        pytest.importorskip("torch")
    command, variables = [sys.executable], os.environ
    if needs not in ("", "gpu"):
        command, variables = [python_with(needs)], variables_of(python_with(needs))
    if needs == "ray":
        command = [*sandbox(), *command]
    if needs == "paddle":
        run(*command, ROOT / "tests/packages/paddle_model.py", folder, cwd=folder)
    variables = variables | {"PATH": f"{BUILD / 'bin'}:{variables['PATH']}"}
    run(*command, "-c", manual.script(samples), cwd=folder, env=variables, timeout=900)


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    source, library = tmp_path_factory.mktemp("cpp") / "samples.cpp", BUILD / "lib"
    source.write_text(manual.cpp_program(CPP))
    flags = ["-std=c++20", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lpropfan"]
    run(os.environ.get("CXX", "g++"), source, *flags, "-o", source.with_suffix(""))
    return source.with_suffix("")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(CPP)), ids=[f"{sample.page}:{sample.line}" for sample in CPP])
def test_cpp_samples(number, cpp_program, folder):
    run(cpp_program, number, cwd=folder, env=os.environ | {"PROPFAN_DEVICE": "cpu"})


def test_no_sample_is_overlooked():
    for page in PAGES:
        text = (ROOT / page).read_text()
        found = [sample for sample in SAMPLES if sample.page == page and sample.language != "sh"]
        assert len(found) + text.count("<!-- not run:") >= len(re.findall(r"```(?:py|c\+\+|cpp)", text)), page


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    text = manual.BLOCK.sub("", (ROOT / page).read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings], file
