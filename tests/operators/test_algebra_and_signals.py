"""Einsum, determinants, Fourier transforms and random numbers."""

import numpy as np
import pytest

import propfan
from support import check, parse_model, random_array
from support.operators import Dynamic, check_operator, operator_model, randoms, run_operator


@pytest.mark.parametrize(
    ("equation", "layouts"),
    [
        ("bhqd,bhkd->bhqk", "bhqd bhkd"),
        ("ij,jk,kl->li", "ij jk kl"),
        ("...ij, ...jk", "bhij hjk"),
        ("iji->j", "iji"),
        ("i,j->ij", "i j"),
        ("ijk,j->", "ijk j"),
        ("ja,Bj", "jk bj"),
        ("b...i,ik->k...b", "bhqi ik"),
    ],
)
def test_einsum(device, equation, layouts):
    sizes = [dict(zip("bhqkdijl", each, strict=True)) for each in ((2, 3, 4, 5, 6, 2, 3, 4), (1, 2, 3, 2, 4, 5, 1, 3))]
    operands = [randoms(*([run[letter] for letter in layout] for run in sizes)) for layout in layouts.split()]
    check_operator(device, "Einsum", *operands, equation=equation, using=lambda *arrays: np.einsum(equation, *arrays))


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "ij->ii", "ij->k", "i1", "i..j"])
def test_einsum_refuses_a_bad_equation(equation):
    # The output's type is given, since the shape inference of onnx 1.23.1 does not end on "i..j".
    model = parse_model(f'g (float[2, 2] x) => (float[?] y) {{ y = Einsum<equation = "{equation}">(x) }}')
    with pytest.raises(propfan.Error, match=r"Einsum.*(equation|term|result)") as error:
        propfan.build(model, device="reference")
    assert error.value.code == "invalid_model"


def test_determinant(device):
    singular = np.float32([[[0, 1], [0, 2]], [[0, 1], [1, 0]]])
    check_operator(device, "Det", Dynamic(random_array(3, 5, 5), singular), using=np.linalg.det)


def as_pairs(values):
    return np.stack([values.real, values.imag], axis=-1).astype(np.float32)


@pytest.mark.parametrize("length", [None, 7, 24, 1536, 521])
@pytest.mark.parametrize("inverse", [0, 1])
def test_complex_transform(device, length, inverse):
    def expected(x):
        return as_pairs((np.fft.ifft if inverse else np.fft.fft)(x[..., 0] + 1j * x[..., 1], length, axis=1))

    operands = randoms((2, 10, 3, 2), (1, 600, 1, 2)), length and np.int64(length), np.int64(1)
    check_operator(device, "DFT", *operands, inverse=inverse, using=expected, atol=2e-4)


@pytest.mark.parametrize("onesided", [0, 1])
def test_transform_of_any_length_that_shows_at_run_time(device, onesided):
    def expected(x):
        return as_pairs((np.fft.rfft if onesided else np.fft.fft)(x[..., 0].astype(np.float64)))

    signals = randoms(*((2, length, 1) for length in (1000, 1, 512, 513, 4099)))
    engine = check_operator(device, "DFT", signals, onesided=onesided, using=expected, atol=1e-3)
    assert engine.scratch_bytes({"x0": (2, 100_000, 1)}) < 2000 * 100_000


def test_transform_whose_length_is_an_input(device):
    def expected(x, length):
        return as_pairs(np.fft.fft(x[..., 0].astype(np.float64), length))

    signals, lengths = randoms(*((1, count, 1) for count in (3000, 5, 700, 0))), Dynamic(600, 2000, 9, 800)
    check_operator(device, "DFT", signals, lengths, using=expected, atol=1e-3)


@pytest.mark.parametrize("length", [9, 16, 1024, 2 * 523])
def test_real_signal_from_one_side(device, length):
    def expected(x):
        return np.fft.irfft(x[..., 0] + 1j * x[..., 1], length)[..., None].astype(np.float32)

    spectra = randoms((2, length // 2 + 1, 2), (1, 3, 2))
    check_operator(device, "DFT", spectra, np.int64(length), inverse=1, onesided=1, using=expected)


@pytest.mark.parametrize("length", [16, 1024])
def test_short_time_transform(device, length):
    window = np.hanning(length).astype(np.float32)

    def expected(x):
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, axis=1)[:, ::100]
        return as_pairs(np.fft.rfft(frames * window))

    check_operator(
        device, "STFT", randoms((2, 1100, 1), (1, 1524, 1)), np.int64(100), window, using=expected, atol=2e-4
    )


@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_random_values_follow_the_distribution_and_the_seed(device, op_type, attributes, mean, deviation):
    model, [inputs] = operator_model(op_type, Dynamic(np.full(40000, 0.2, np.float32)), **attributes)
    context = propfan.build(model, device=device).make_context()
    context.seed(1)
    first, second = context.run(inputs)["y0"], context.run(inputs)["y0"]
    context.seed(1)
    assert np.array_equal(context.run(inputs)["y0"], first)
    assert not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=deviation / 30)


def test_multinomial(device):
    chances = np.float32([[0.1, 0, 0.9], [0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        [samples] = run_operator(device, "Multinomial", Dynamic(np.log(chances) + 200), sample_size=20000)
    shares = np.array([np.bincount(row, minlength=3) / 20000 for row in samples])
    assert shares == pytest.approx(chances, abs=0.025)
    assert not shares[chances == 0].any()


def test_short_time_transform_of_a_signal_with_no_last_axis(device):
    operands = randoms((2, 70), (1, 45)), np.int64(5), np.hanning(20).astype(np.float32), np.int64(20)
    check_operator(device, "STFT", *operands, atol=1e-4)


def test_gemm_takes_a_vector_for_a_row(device):
    """ONNX Runtime does so where it cannot see the rank before the run."""
    x, w = random_array(5), random_array(3, 5)
    model = parse_model("g (float[5] x) => (float[1, 3] y) { y = Gemm<transB = 1>(x, w) }", {"w": w})
    check(model, {"x": x}, device, {"y": x[None] @ w.T})
