"""Each operator that ONNX Runtime defines and Propfan runs, against it, over all that its schema allows."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from packaging.version import Version

import propfan
from onnxruntime_cases import CASES
from onnxruntime_cases.table import schemas
from support import ROOT, assert_close, oracle

# ONNX Runtime 1.30 lacks what these use, or leaves a part of the result unwritten.
NEED_1_32 = {
    "GatedRMSNorm: sigmoid",
    "GatherBlockQuantized: out of range",
    "GatherBlockQuantized: small floats",
    "GatherBlockQuantized: small floats with one scale",
    "GroupQueryAttention: capped scores",
    "GroupQueryAttention: padded chunks",
    "GroupQueryAttention: padded chunks in a window",
    "GroupQueryAttention: scores",
    "GroupQueryAttention: sliding cache of padded chunks",
    "GroupQueryAttention: weights",
    "MatMulNBits: left out",
}


def named(cases):
    parameters = []
    is_older = Version(onnxruntime.__version__) < Version("1.32")
    for case in cases:
        name = f"{case.schema.name}: {case.label}"
        marks = pytest.mark.skipif(is_older and (name in NEED_1_32 or "MoE" in name), reason="needs ONNX Runtime 1.32")
        parameters.append(pytest.param(case, id=name, marks=marks))
    return parameters


def registered():
    """A test keeps the manual's list equal to the registry. ONNX Runtime has schemas for TensorRT's plugins too."""
    others = (ROOT / "docs/operators.md").read_text().split("## Other operators")[1]
    return [name for name in re.findall(r"^\| (\S+) \| \d", others, re.M) if name in schemas() and "_TRT" not in name]


@pytest.mark.parametrize("case", named(case for case in CASES if not case.refused))
def test_the_result_is_onnx_runtimes(device, case):
    model, runs = case.model()
    engine = propfan.build(model, device=device)
    assert runs
    for run, inputs in enumerate(runs):
        given = case.given_in(run)
        actual = {name: np.array(value) for name, value in engine.run(inputs).items()}
        expected = dict(zip(actual, case.expected(**given), strict=False)) if case.expected else oracle(model, inputs)
        if case.defined:
            case.defined(actual, given)
            case.defined(expected, given)
        for name, codes in actual.items():
            if case.steps and codes.shape == expected[name].shape:
                near = abs(codes.astype(int) - expected[name]) <= case.steps
                assert np.count_nonzero(codes != expected[name]) <= 1 + codes.size // 50
                codes[near] = expected[name][near]
        assert_close(actual, expected, case.tolerance, case.tolerance)


@pytest.mark.parametrize("case", named(case for case in CASES if case.refused))
def test_what_is_not_implemented_is_refused(case):
    with pytest.raises(propfan.Error, match=case.refused) as error:
        propfan.build(case.model()[0], device="none")
    assert error.value.code == "unsupported"


@pytest.mark.parametrize("operator", registered())
def test_the_cases_cover_the_schema(operator):
    schema = schemas()[operator]
    covered = {name for case in CASES if case.operator == operator for name in (*case.given, *case.outputs)}
    assert {*schema.attributes, *(each.name for each in schema.inputs + schema.outputs[1:])} <= covered


@pytest.mark.parametrize("case", named(case for case in CASES if case.label == "plain"))
def test_what_a_later_schema_may_add_is_refused(case):
    def refuse(change, reason):
        model = case.model()[0]
        change(model.graph.node[0])
        with pytest.raises(propfan.Error, match=reason):
            propfan.build(model, device="none")

    def padding(names, parameters):
        return [""] * (len(parameters) - len(names))

    refuse(lambda node: node.attribute.append(onnx.helper.make_attribute("newer", 1)), "attribute 'newer'")
    refuse(lambda node: node.input.extend([*padding(node.input, case.schema.inputs), node.input[0]]), r"input \d+")
    refuse(lambda node: node.output.extend([*padding(node.output, case.schema.outputs), "newer"]), r"output \d+")
