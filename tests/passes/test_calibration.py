"""Measuring ranges, and the files that hold them."""

import struct

import numpy as np
import pytest

import propfan
from support import oracle, parse_model, random_array, relative_error
from support.precision import images, residual_network, save_case

NEGATION = parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def limit(batches, method):
    ranges = propfan.calibrate(NEGATION, ({"x": np.float32(x)} for x in batches), method=method, device="cpu")
    return max(-ranges["y"].low, ranges["y"].high)


def test_min_max_finds_the_finite_extremes_over_all_samples(device):
    samples = [{"x": np.float32([1, np.inf, -2])}, {"x": np.float32([np.nan, 5])}, {"x": np.float32([])}]
    assert propfan.calibrate(NEGATION, samples, device=device) == {"x": (-2, 5, ()), "y": (-5, 2, ())}


def test_percentile_holds_as_the_range_grows():
    batches = [np.random.default_rng(0).standard_normal(100_000) * size for size in (1e-3, 1, 3)]
    assert limit(batches, "percentile") == pytest.approx(np.percentile(np.abs(batches), 99.99), rel=2e-3)


def test_entropy_clips_an_outlier_but_not_an_even_spread():
    random = np.random.default_rng(0)
    assert 3 < limit([random.standard_normal(200_000), [40]], "entropy") < 6
    assert limit([random.uniform(0, 1, 2_000_000)], "entropy") > 0.98


def test_zeros_do_not_move_the_entropy_limit():
    values = np.random.default_rng(0).standard_normal(100_000)
    assert limit([values, np.zeros(1_000_000)], "entropy") == limit([values], "entropy")


@pytest.mark.parametrize(
    ("samples", "options", "words"),
    [([], {}, "at least one"), ([{"z": np.ones(1, "f")}], {}, "'x'"), ([{}], {"method": "kl"}, "percentile")],
)
def test_bad_requests_are_explained(samples, options, words):
    with pytest.raises(propfan.Error, match=words):
        propfan.calibrate(NEGATION, samples, device="cpu", **options)


def test_a_tensorrt_cache_is_written_back_as_it_was_read(tmp_path):
    scales = np.random.default_rng(0).lognormal(0, 3, 2000).astype(np.float32) / np.float32(127)
    lines = [f"(Layer* {i}) a/b:0: {struct.pack('>f', scale).hex()}" for i, scale in enumerate(scales)]
    (tmp_path / "in").write_bytes("\r\n".join(["TRT-8XXX-EntropyCalibration2 ", *lines, ""]).encode())
    ranges = propfan.read_calibration(tmp_path / "in")
    assert ranges["(Layer* 7) a/b:0"].high == pytest.approx(127 * scales[7])
    propfan.write_calibration(tmp_path / "out", ranges)
    header, *written = (tmp_path / "out").read_text().splitlines()
    assert header.startswith("TRT-")
    assert sorted(written) == sorted(lines)


def test_json_keeps_everything(tmp_path):
    ranges = {'a "b"\n': (-0.25, 3.0, (1.0, 3.0)), "CLS": (0.0, 2.0**100, ())}
    propfan.write_calibration(tmp_path / "ranges.json", ranges)
    assert propfan.read_calibration(tmp_path / "ranges.json") == ranges


def test_onnx_runtime_tables_are_read(tmp_path):
    from onnxruntime.quantization import CalibrationMethod, write_calibration_table
    from onnxruntime.quantization.calibrate import TensorsData

    table = TensorsData(CalibrationMethod.MinMax, {"a b:0": (np.float32([-1.5]), np.float32([4]))})
    write_calibration_table(table, dir=str(tmp_path))
    assert propfan.read_calibration(tmp_path / "calibration.json") == {"a b:0": (-1.5, 4, ())}
    assert propfan.read_calibration(tmp_path / "calibration.cache") == {"a b:0": (-4, 4, ())}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no tensor"),
        (b"TRT-8600-EntropyCalibration2\n", "no tensor"),
        (b"TRT-8600-EntropyCalibration2\nx: 3c010a14\ny: 0.5\n", "line 3"),
        (b"TRT-8600-EntropyCalibration2\nx: bc010a14\n", "line 2"),
        (b"\x08\x07\xff\x00", "line 1"),
        (b'{"x": {"lowest": 1}}', "highest"),
    ],
)
def test_damaged_tables_are_refused(tmp_path, content, words):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(propfan.Error, match=words):
        propfan.read_calibration(tmp_path / "table")


def test_a_cache_alone_builds_the_engine_that_the_samples_do(cli, tmp_path):
    save_case(tmp_path, residual_network(), images(3))
    cli("calibrate", "model.onnx", "--samples", "samples", "-o", "ranges.cache")
    run = ("run", "model.onnx", "--precision", "int8", "--inputs", "samples/0.npz", "--outputs")
    cli(*run, "cached.npy", "--calibration-cache", "ranges.cache")
    cli(*run, "sampled.npy", "--samples", "samples", "--calibration-cache", "new.cache")
    np.testing.assert_array_equal(np.load(tmp_path / "cached.npy"), np.load(tmp_path / "sampled.npy"))
    assert (tmp_path / "new.cache").read_text() == (tmp_path / "ranges.cache").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("calibrate",), "--samples"),
        (("build", "--precision", "int8"), "samples or a calibration cache"),
        (("build", "--precision", "int8", "--calibration-cache", "missing"), "missing"),
        (("build", "--precision", "int8", "--calibration-cache", "other"), "no tensor of this model"),
        (("build", "--calibration-cache", "other"), "--precision"),
        (("build", "--precision", "fp16", "--samples", "samples", "--calibration-method", "entropy"), "overflow"),
    ],
)
def test_the_command_explains_what_is_missing(cli, tmp_path, arguments, words):
    save_case(tmp_path, residual_network(), images(1))
    (tmp_path / "other").write_text("elsewhere 1.5\n")
    assert words in cli(*arguments, "model.onnx", "-o", "result", status=2).stderr
    assert not (tmp_path / "result").exists()


def test_a_product_in_a_branch_is_calibrated_and_quantised(device):
    model = parse_model(
        """g (float[n, 32] x, bool c) => (float[n, 32] y) { y = If(c) <
          then_branch = t () => (float[n, 32] a) { inner = Tanh(x)  a = MatMul(inner, w) },
          else_branch = e () => (float[n, 32] b) { b = Neg(x) }> }""",
        {"w": random_array(32, 32)},
    )
    inputs = {"x": random_array(16, 32), "c": np.array(True)}
    assert propfan.calibrate(model, [inputs], device=device)["inner"][1] == pytest.approx(np.tanh(inputs["x"].max()))
    engine = propfan.build(model, device=device, precision="int8", samples=[inputs])
    assert 2e-3 < relative_error(engine.run(inputs)["y"], oracle(model, inputs)["y"]) < 3e-2
