"""ONNX's own backend tests, on each device, after a save and a load.

Tests that cannot pass are listed in known_failures/: all.txt holds for every device, and DEVICE.txt for one. A line is
a name or a glob, then the reason. A listed test that passes fails the run.
"""

import fnmatch
import functools
from pathlib import Path

import pytest

import propfan
from support import assert_close
from support.onnx_cases import DATA, case_names, data_sets

LISTS = Path(__file__).parent / "known_failures"
CASES = case_names()

# The tolerances of ONNX's own runner.
RTOL, ATOL = 1e-3, 1e-7


@functools.cache
def read_list(name):
    path = LISTS / f"{name}.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return dict(line.split(maxsplit=1) for line in lines if line and not line.startswith("#"))


@pytest.fixture(autouse=True)
def mark_known_failure(request):
    parameters = getattr(request.node, "callspec", None)
    if parameters and "case" in parameters.params:
        for pattern, reason in (read_list("all") | read_list(parameters.params["device"])).items():
            if fnmatch.fnmatchcase(parameters.params["case"], pattern):
                # Whatever the reason, it must show as a clean error or a mismatch.
                request.applymarker(
                    pytest.mark.xfail(reason=reason, raises=(propfan.Error, AssertionError), strict=True)
                )


@pytest.mark.parametrize("case", CASES)
def test_onnx(case, device):
    portable = propfan.build(DATA / case / "model.onnx", device="none", cache=False)
    context = propfan.load(portable.to_bytes(), device=device).make_context()
    context.seed(0)  # or a few Bernoulli draws would match by chance
    runs = list(data_sets(DATA / case))
    assert runs
    for inputs, expected in runs:
        assert_close(context.run(inputs), expected, RTOL, ATOL)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("case", CASES)
def test_onnx_from_the_command_line(case, device, cli, tmp_path):
    model = DATA / case / "model.onnx"
    (tmp_path / "model.onnx").symlink_to(model)
    for data in sorted(model.parent.glob("test_data_set_*")):
        cli("run", model, "--device", device, "--seed", 0, "--inputs", data, "--outputs", tmp_path / data.name)
        for file in data.glob("input_*.pb"):
            (tmp_path / data.name / file.name).symlink_to(file)
    for (_, actual), (_, expected) in zip(data_sets(tmp_path), data_sets(model.parent), strict=True):
        assert_close(actual, expected, RTOL, ATOL)


def test_the_suites_are_there():
    assert len(CASES) > 1800, f"{DATA} lacks ONNX's test data; set PROPFAN_ONNX_TEST_DATA to that of onnx 1.22"


@pytest.mark.parametrize("name", [path.stem for path in sorted(LISTS.glob("*.txt"))])
def test_each_known_failure_names_a_test(name):
    assert [pattern for pattern in read_list(name) if not fnmatch.filter(CASES, pattern)] == []
