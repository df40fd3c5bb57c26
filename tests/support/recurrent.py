"""One recurrent layer of any size, with sequence lengths and first states."""

import numpy as np

from support.models import make_model, node, random_array
from support.operators import integers

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_layer(op_type, hidden, constant_weights=True, **attributes):
    """The model, and a function from the steps and the batch size to its inputs."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    width = GATES[op_type] * hidden

    def weights():
        shapes = {"w": (width, 3), "r": (width, hidden), "b": (2 * width,)}
        return {name: random_array(count, *shape) / np.float32(2 * shape[-1] ** 0.5) for name, shape in shapes.items()}

    def sample(steps, batch):
        lengths = integers(min(steps, 1), steps + 1, batch, dtype=np.int32)
        given = {"x": random_array(steps, batch, 3), "lengths": lengths, "first": random_array(count, batch, hidden)}
        return given if constant_weights else given | weights()

    inputs = {
        "x": (np.float32, ["steps", "batch", 3]),
        "lengths": (np.int32, ["batch"]),
        "first": (np.float32, [count, "batch", hidden]),
    }
    outputs = ["y", "last", "cell"][: 3 if op_type == "LSTM" else 2]
    layer = node(op_type, "x w r b lengths first", outputs, hidden_size=hidden, **attributes)
    if constant_weights:
        return make_model([layer], inputs, outputs, weights()), sample
    return make_model([layer], inputs | weights(), outputs), sample
