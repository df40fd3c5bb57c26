"""Indices out of range are errors, and positions beyond 2**31 are right."""

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, parse_model, random_array

# By name: the nodes, and the shape of the indices, which go into an axis of size 5.
INDEXERS = {
    "Gather": ("y = Gather(x, i)", (4,)),
    "Gather on the last axis": ("t = Transpose(x)  y = Gather<axis = 1>(t, i)", (4,)),
    "Gather in a fused kernel": ("a = Relu(x)  g = Gather(a, i)  b = Tanh(g)  y = Softmax(b)", (4,)),
    "GatherElements": ("y = GatherElements(x, i)", (2, 8)),
    "GatherND": ("y = GatherND(x, i)", (4, 1)),
    "ScatterElements": ('u = Cast<to = 1>(i)  y = ScatterElements<reduction = "add">(x, i, u)', (2, 8)),
    "ScatterND": ("y = ScatterND(x, i, rows)", (4, 1)),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_right(name, device):
    nodes, shape = INDEXERS[name]
    ports = f"(float[N, 8] x, int64{list(shape)} i) => (float[?, ?] y)"
    model = parse_model(f"g {ports} {{ {nodes} }}", {"rows": random_array(4, 8)} if "rows" in nodes else {})
    good = {"x": random_array(5, 8), "i": np.resize([0, -1, 2, -4], shape)}
    expected = oracle(model, good)
    context = propfan.build(model, device=device).make_context()
    for index in (5, -6, 2**31, 2**32, -(2**32), 2**61, 2**63 - 1, -(2**63)):
        bad = good | {"i": good["i"].copy()}
        bad["i"].flat[3] = index
        with pytest.raises(propfan.Error, match=r"(?i)index") as caught:
            context.run(bad)
        assert caught.value.code == "invalid_input"
        with pytest.raises(propfan.Error, match=r"(?i)index"):
            context.enqueue(bad, {"y": np.empty_like(expected["y"])})
            context.wait()
        assert_close(context.run(good), expected)
    with pytest.raises(propfan.Error):
        context.run(good | {"x": random_array(0, 8)})


ROWS, COLUMNS = 66_000, 33_001
PLACES = [0, 40_000, 65_073, 65_074, ROWS - 1]  # position 2**31 is in row 65,073
# By name: what is done to the table, and NumPy's way to the rows at PLACES of the result.
LARGE = {
    "Gather": ("y = Gather(table, places)", None),
    "element-wise": ("y = BitwiseXor(table, last_row)", lambda table: table[PLACES] ^ table[-1]),
    "Reduce": ("y = ReduceMax(table, one)", lambda table: table[PLACES].max(1, keepdims=True)),
    "ArgMax": ("p = ArgMax<axis = 1>(table)  y = Cast<to = 2>(p)", lambda t: t[PLACES].argmax(1)[:, None] % 256),
    "Slice": ("y = Slice(table, minus, least, zero, minus)", lambda table: table[::-1][PLACES]),
    "Concat": ("y = Concat<axis = 0>(last_row, table)", lambda table: table[np.array(PLACES) - 1]),
    "Pad": ("y = Pad(table, pads)", lambda table: np.pad(table[PLACES], [(0, 0), (1, 2)])),
    "ScatterND": ("y = ScatterND(table, spot, last_row)", lambda table: table[[*PLACES[:3], -1, -1]]),
}


@pytest.fixture(scope="module")
def table():
    """Its values repeat with a prime period, so a position that wraps at 2**31 or 2**32 finds another."""
    period = np.random.default_rng(0).integers(0, 2**24, 1_000_003) ** 0.5 // 16
    return np.resize(period.astype(np.uint8), (ROWS, COLUMNS))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", LARGE)
def test_more_than_two_billion_elements(name, device, table):
    nodes, rows_of = LARGE[name]
    constants = {"places": PLACES, "zero": [0], "one": [1], "minus": [-1], "least": [-(2**62)]}
    constants |= {"pads": [0, 1, 0, 2], "spot": [[PLACES[3]]], "last_row": table[-1:]}
    model = parse_model(f"g (uint8[N, {COLUMNS}] table) => (uint8[?, ?] y) {{ {nodes} }}", constants)
    y = propfan.build(model, device=device, dims={"N": 4}).run({"table": table})["y"]
    np.testing.assert_array_equal(y[PLACES] if rows_of else y, rows_of(table) if rows_of else table[PLACES])
