"""RNN, GRU and LSTM with dynamic batches and lengths."""

import numpy as np
import pytest

import propfan
from support import assert_close, oracle, random_array
from support.operators import Dynamic, check_operator, operator_model, randoms
from support.recurrent import GATES

HIDDEN, FEATURES = 5, 3


def weights(op_type, count):
    width = GATES[op_type] * HIDDEN
    return [random_array(count, *shape) / 2 for shape in ((width, FEATURES), (width, HIDDEN), (2 * width,))]


def check_layer(device, op_type, *operands, **options):
    outputs = 3 if op_type == "LSTM" else 2
    return check_operator(device, op_type, *operands, hidden_size=HIDDEN, outputs=outputs, **options)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_sequences_of_different_lengths(device, op_type, direction):
    count = 2 if direction == "bidirectional" else 1
    x = randoms((6, 3, FEATURES), (1, 1, FEATURES), (9, 2, FEATURES))
    lengths = Dynamic(np.int32([6, 0, 4]), np.int32([1]), np.int32([3, 7]))
    states = [randoms(*[(count, batch, HIDDEN) for batch in (3, 1, 2)]) for _ in range(2 if op_type == "LSTM" else 1)]
    check_layer(device, op_type, x, *weights(op_type, count), lengths, *states, direction=direction)


@pytest.mark.parametrize("op_type", GATES)
def test_a_single_step_needs_no_loop(device, op_type):
    engine = check_layer(device, op_type, randoms((1, 2, FEATURES), (1, 4, FEATURES)), *weights(op_type, 1))
    assert "Loop" not in [layer.kind for layer in engine.layers]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
                "activation_alpha": [0.3, 0.2],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", {"activations": ["Relu"]}),
    ],
)
def test_attributes(device, op_type, attributes):
    check_layer(device, op_type, randoms((6, 2, FEATURES), (3, 1, FEATURES)), *weights(op_type, 1), **attributes)


def test_peepholes(device):
    x = randoms((6, 2, FEATURES), (3, 1, FEATURES))
    operands = *weights("LSTM", 2), None, None, None, random_array(2, 3 * HIDDEN)
    check_layer(device, "LSTM", x, *operands, direction="bidirectional")


def test_batch_first_layout(device):
    parameters = weights("GRU", 2)
    usual, _ = operator_model(
        "GRU",
        randoms((6, 2, FEATURES), (3, 1, FEATURES)),
        *parameters,
        hidden_size=HIDDEN,
        outputs=2,
        direction="bidirectional",
    )

    def expected(x):
        y, last = oracle(usual, {"x0": x.transpose(1, 0, 2)}).values()
        return y.transpose(2, 0, 1, 3), last.transpose(1, 0, 2)

    x = randoms((2, 6, FEATURES), (3, 7, FEATURES))
    check_layer(device, "GRU", x, *parameters, layout=1, direction="bidirectional", using=expected)


def test_half_precision(device):
    x = randoms((12, 2, FEATURES), (3, 1, FEATURES))
    model, runs = operator_model("LSTM", x, *weights("LSTM", 1), hidden_size=HIDDEN, outputs=3)
    engine = propfan.build(model, device=device, precision="fp16")
    assert_close(engine.run(runs[0]), oracle(model, runs[0]), rtol=1e-2, atol=1e-2)
