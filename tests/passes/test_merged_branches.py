"""Parallel convolutions of one value become one, as RepVGG and MobileOne have them before they are deployed."""

import numpy as np
import pytest

import propfan
from support import make_model, node, oracle, random_array, relative_error

CHANNELS = 8
SAME = {"kernel": 3, "pads": [1] * 4}


def block(*branches, group=1, outputs=("y",)):
    """The ReLU of a sum. A branch is a Conv's attributes, "scaled" for a batch norm alone, or the name of a value."""
    nodes, constants, total = [], {}, None
    for i, branch in enumerate(branches):
        value = "x" if branch == "scaled" else branch
        if isinstance(branch, dict):
            attributes, value = {"group": group} | branch, f"conv{i}"
            size = attributes.pop("kernel")
            constants[f"w{i}"] = random_array(CHANNELS, CHANNELS // attributes["group"], size, size)
            nodes.append(node("Conv", [attributes.pop("of", "x"), f"w{i}"], value, **attributes))
        if branch != "x":
            statistics = {f"{name}{i}": np.abs(random_array(CHANNELS)) + 0.5 for name in "gbmv"}
            nodes.append(node("BatchNormalization", [value, *statistics], f"branch{i}"))
            value, constants = f"branch{i}", constants | statistics
        if total:
            nodes.append(node("Add", [value, total], f"sum{i}"))
        total = f"sum{i}" if total else value
    stem = [node("Conv", "image stem", "features"), node("Relu", "features", "x"), node("Tanh", "x", "other")]
    constants["stem"] = random_array(CHANNELS, CHANNELS, 1, 1)
    nodes = [*stem, *nodes, node("Relu", total, "y")]
    return make_model(nodes, {"image": (np.float32, ["n", CHANNELS, 9, 9])}, list(outputs), constants)


def count_convolutions(model, device, tolerance=1e-5, **options):
    """Without the stem."""
    engine, inputs = propfan.build(model, device=device, **options), {"image": random_array(2, CHANNELS, 9, 9)}
    results = engine.run(inputs)
    for name, expected in oracle(model, inputs).items():
        assert relative_error(results[name], expected) < tolerance
    return sum(layer.kind in ("Conv", "MatMul") for layer in engine.layers) - 1


STRIDED = {"strides": [2, 2]}
MERGED = {
    "RepVGG": [SAME, {"kernel": 1}, "scaled"],
    "MobileOne": ["scaled", {"kernel": 1}, SAME, SAME, SAME],
    "a plain residual": [SAME, "x", {"kernel": 1}],
    "strided": [SAME | STRIDED, {"kernel": 1} | STRIDED],
    "off the centre": [{"kernel": 3, "pads": [2, 0, 0, 2]}, {"kernel": 2, "pads": [1, 0, 0, 1]}, "scaled"],
    "dilated within a larger window": [{"kernel": 5, "pads": [2] * 4}, SAME | {"pads": [2] * 4, "dilations": [2, 2]}],
}
APART = {
    "between the taps": [{"kernel": 3, "pads": [2] * 4, "dilations": [2, 2]}, SAME],
    "beyond the window": [SAME, {"kernel": 3, "pads": [2, 2, 0, 0]}],
    "other groups": [SAME, SAME | {"group": 2}],
    "another value": [SAME, SAME | {"of": "other"}],
    "other strides": [{"kernel": 5}, {"kernel": 1} | STRIDED],
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("group", [1, 2, CHANNELS])
@pytest.mark.parametrize("name", MERGED)
def test_branches_become_one_convolution(device, name, group):
    assert count_convolutions(block(*MERGED[name], group=group), device) == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_in_half_precision(device):
    assert count_convolutions(block(*MERGED["MobileOne"]), device, tolerance=3e-3, precision="fp16") == 1


@pytest.mark.parametrize("name", APART)
def test_other_branches_stay_apart(name):
    assert count_convolutions(block(*APART[name]), "cpu") == 2


def test_a_branch_that_is_read_elsewhere_stays():
    assert count_convolutions(block(SAME, SAME, outputs=("y", "branch1")), "cpu") == 2
