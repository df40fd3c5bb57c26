"""Scatters, TopK, scans and selection, with dynamic sizes."""

import numpy as np
import pytest

import propfan
from support import check, make_model, node, random_array
from support.operators import Dynamic, check_operator, integers, randoms, run_operator


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_scatter_with_more_index_rows_than_data_rows(device, reduction, dtype):
    def expected(data, indices, updates):
        result = data.copy()
        function = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[reduction]
        function.at(result, (indices, np.arange(indices.shape[1])), updates)
        return result

    data = randoms((3, 4), (2, 5), (2, 5), dtype=dtype)
    indices = Dynamic(integers(-3, 3, 11, 4), integers(-2, 2, 9, 3), integers(0, 1, 0, 5))
    updates = randoms((11, 4), (9, 3), (0, 5), dtype=dtype)
    check_operator(device, "ScatterElements", data, indices, updates, reduction=reduction, using=expected)


def test_scatter_nd_writes_slices(device):
    indices = Dynamic([[0, 1], [-1, 0]], [[1, 1], [0, 2], [4, -3]])
    check_operator(device, "ScatterND", randoms((2, 2, 3), (5, 3, 2)), indices, randoms((2, 3), (3, 2)))


@pytest.mark.parametrize("index", [3, -4])
def test_scatter_refuses_an_index_beyond_its_own_axis(device, index):
    # Flattened, these positions would still lie within the data.
    with pytest.raises(propfan.Error, match="range") as error:
        run_operator(device, "ScatterND", randoms((4, 3)), Dynamic([[2, index]]), randoms((1,)))
    assert error.value.code == "invalid_input"


def test_scatter_refuses_updates_of_another_shape(device):
    with pytest.raises(propfan.Error, match="axis 0 of updates has size 3; expected 2"):
        run_operator(device, "ScatterElements", randoms((4, 3)), integers(0, 3, 2, 3), randoms((3, 2)))


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(device, mode):
    starts = Dynamic([0, 3], [7 if mode == "circular" else 1])
    cache, update = randoms((2, 3, 5, 4), (1, 3, 8, 4)), randoms((2, 3, 2, 4), (1, 3, 3, 4))
    check_operator(device, "TensorScatter", cache, update, starts, mode=mode, opset=24, using="onnx")


def test_col2im(device):
    columns = randoms((1, 12, 9), (3, 6, 9))
    sizes = np.array([5, 5]), np.array([2, 3])
    check_operator(device, "Col2Im", columns, *sizes, strides=[2, 1], pads=[1, 0, 1, 2], dilations=[1, 2])


def test_unpooling_undoes_pooling(device):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "p i", **window), node("MaxUnpool", "p i", "y", **window)]
    model = make_model(nodes, {"x": (np.float32, ["N", 3, "H", 6])}, ["y"])
    check(model, {"x": random_array(2, 3, 4, 6)}, device)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_a_large_run_time_k_puts_equal_values_in_index_order(device, largest):
    def expected(x, k):
        order = np.argsort(-x if largest else x, axis=1, kind="stable")[:, : k[0]]
        return np.take_along_axis(x, order, 1), order

    x = Dynamic(*(integers(0, 50, 2, size, dtype=np.float32) for size in (6000, 4097, 7, 7)))
    check_operator(device, "TopK", x, Dynamic([5000], [4097], [1], [0]), largest=largest, outputs=2, using=expected)


def test_top_k_tells_apart_int64_values_that_a_double_cannot(device):
    x = np.array([[2**62 + 1], [2**62 + 3], [2**62 + 2], [-(2**63)]])
    values, indices = run_operator(device, "TopK", Dynamic(x), np.array([3]), axis=0, outputs=2)
    assert indices.ravel().tolist() == [1, 2, 0]
    assert values.ravel().tolist() == [2**62 + 3, 2**62 + 2, 2**62 + 1]


@pytest.mark.parametrize("k", [5, -1])
def test_top_k_refuses_an_impossible_k(device, k):
    with pytest.raises(propfan.Error, match=str(k)):
        run_operator(device, "TopK", randoms((4,)), Dynamic([k]), outputs=2)


def test_int64_constants_beyond_int32_are_data(device):
    limits = np.array([2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 8, -(2**63) + 8])
    x = np.array([2**31 - 1, 5, 2**53 + 1, 7, -8])
    nodes = [node(op, "x limits", op) for op in ("Add", "Equal", "Max")]
    nodes += [
        node("CumSum", "Max axis", "CumSum"),
        node("Sub", "limits limits", "zero"),
        node("Less", "zero x", "Less"),
    ]
    expected = {"Add": x + limits, "Equal": x == limits, "Max": np.maximum(x, limits)}
    expected |= {"CumSum": np.cumsum(expected["Max"]), "Less": x > 0}
    model = make_model(nodes, {"x": x}, list(expected), {"limits": limits, "axis": np.int64(0)})
    check(model, {"x": x}, device, expected)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sum(device, exclusive, reverse):
    x = randoms((2, 1, 3), (1, 300, 2), (2, 0, 3))
    check_operator(device, "CumSum", x, np.int64(-2), exclusive=exclusive, reverse=reverse, atol=1e-4)


def test_compress_keeps_some_none_or_all(device):
    condition = Dynamic([True, False, True], [False, False], [True] * 4)
    check_operator(device, "Compress", randoms((2, 5), (3, 2), (1, 4)), condition, axis=1)


def test_one_hot_leaves_indices_out_of_range_off(device):
    indices = Dynamic([[0, -1, 4, -5]], [[2], [7]])
    check_operator(device, "OneHot", indices, Dynamic(4, 3), np.array([-1, 2], np.float32), axis=1)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(device, time_axis):
    x, lengths = randoms((3, 3, 2), (4, 4, 2)), Dynamic([3, 1, 2], [4, 2, 1, 3])
    check_operator(device, "ReverseSequence", x, lengths, time_axis=time_axis, batch_axis=1 - time_axis)


@pytest.mark.parametrize("attributes", [{"sorted": 0}, {"sorted": 1, "axis": 1}, {"sorted": 0, "axis": 0}])
def test_unique(device, attributes):
    check_operator(device, "Unique", Dynamic(integers(0, 2, 2, 9), integers(-1, 1, 12, 2)), outputs=4, **attributes)
