"""The predictor for Ray Data: what it makes of a batch, and its work on a real cluster."""

import numpy as np
import pytest

import propfan
from support import assert_close, parse_model, random_array
from support.packages import run_tests_with
from support.sandbox import sandbox

MODEL = parse_model("""g (float[N, T] x, int32[N] k) => (float[N, T] y, int32[N] m) {
    y = Neg(x)  m = Neg(k)
}""")
K = np.array([1, 2, 3])


def test_a_batch_keeps_its_other_columns(tmp_path):
    engine, x = propfan.build(MODEL, device="none"), random_array(3, 2, dtype=np.float64)
    engine.save(tmp_path / "engine")
    for model in (MODEL, engine, tmp_path / "engine"):
        result = propfan.ray.Predictor(model, columns={"x": "features"})({"id": K, "features": x, "k": K})
        assert_close(result, {"id": K, "y": -x.astype(np.float32), "m": -K.astype(np.int32)})


def test_a_column_of_whole_numbers_feeds_a_float_input():
    assert_close(propfan.ray.Predictor(MODEL)({"x": K[:, None], "k": K})["y"], -K[:, None].astype(np.float32))


def test_rows_of_different_shapes_keep_their_order():
    x = np.array([random_array(2), random_array(5), random_array(2)], object)
    result = propfan.ray.Predictor(MODEL)({"x": x, "k": K})
    assert_close([*result["y"], result["m"]], [*-x, -K.astype(np.int32)])


@pytest.mark.parametrize(
    ("batch", "mentions"),
    [
        ({"k": K}, "column 'x'"),
        ({"x": np.ones((3, 2)), "k": K + 0.5}, "'k'"),
        ({"x": np.ones((3, 2)), "k": K << 40}, "do not fit int32"),
        ({"x": np.ones((3, 2)), "k": K, "y": K}, "replace the column"),
        ([1, 2], "numpy"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(batch, mentions):
    with pytest.raises(propfan.Error, match=mentions):
        propfan.ray.Predictor(MODEL)(batch)


def test_what_cannot_be_a_column_is_refused():
    with pytest.raises(propfan.Error, match="columns"):
        propfan.ray.Predictor(MODEL, columns={"z": "x"})
    total = parse_model("g (float[N] x) => (float[1] y) { y = ReduceSum(x) }")
    with pytest.raises(propfan.Error, match="each row"):
        propfan.ray.Predictor(total)({"x": np.ones(3)})


@pytest.mark.slow
def test_on_a_cluster():
    run_tests_with("ray", start=sandbox())
