"""The layers of hybrid language models."""

import numpy as np

from onnxruntime_cases.table import in_half, real, reals, tokens, vary
from support.operators import Dynamic


def causal_conv():
    base = {"input": reals((2, 6, 5), (1, 6, 1)), "weight": real(6, 1, 3), "outputs": ["present_state"]}
    last = {"channels_last": 1, "input": tokens(2, 3), "past_state": reals((2, 2, 2, 3), (1, 2, 2, 3))}
    changes = {
        "past": {"past_state": reals((2, 6, 2), (1, 6, 2)), "bias": real(6), "activation": "silu", "ndim": 1},
        "dilated": {"past_state": reals((2, 6, 4), (1, 6, 4)), "dilation": 2, "activation": "swish"},
        "channels last": last,
        "state updates": {"outputs": ["present_state", "state_update"], "refused": "state_update"},
    }
    others = (
        "ndim input_channel_offset input_channels state_channels_last state_length state_update_capacity state_window"
    )
    return vary("CausalConvWithState", base, changes | {name: {name: 2, "refused": name} for name in others.split()})


def linear_attention():
    def small(width, sign=1):
        return Dynamic(*(sign * abs(each) / 4 for each in tokens(width).arrays))

    base = {"query": tokens(8), "key": small(8), "value": tokens(6), "decay": small(2, -1), "beta": small(2)}
    base |= {"q_num_heads": 2, "kv_num_heads": 2, "outputs": ["present_state"]}
    changes = {
        "past": {"past_state": reals((2, 2, 4, 3), (1, 2, 4, 3)), "scale": 0.7, "chunk_size": 2, "state_window": 0},
        "linear": {"update_rule": "linear", "decay": None, "beta": None},
        "gated for each feature": {"update_rule": "gated", "decay": small(8, -1), "beta": None},
        "delta with one rate": {"update_rule": "delta", "decay": None, "beta": small(1)},
        "more queries": {"query": tokens(16), "q_num_heads": 4},
        "more values": {"kv_num_heads": 4, "value": tokens(12), "decay": small(4, -1), "beta": small(4)},
        "window": {"state_window": 2, "refused": "state_window"},
    }
    return vary("LinearAttention", base, changes)


def gates():
    gate = {"a": tokens(4), "dt_bias": real(4), "decay_scale": real(4)}
    norm = {"X": tokens(12), "scale": real(4), "gate": tokens(12)}
    add = {"X": tokens(8), "Y": tokens(8), "gate": tokens(1)}
    half = {"a": tokens(4, dtype=np.float16), "tolerance": 2e-3}
    return [
        *vary("LinearAttentionGate", gate, {"rate": {"b": tokens(4), "outputs": ["beta"]}, "half": half}),
        *vary("GatedRMSNorm", norm, {"sigmoid": {"activation": "sigmoid", "epsilon": 0.5}, "half": in_half(norm)}),
        *vary("GatedAdd", add, {"projected": {"gate_weight": real(1, 1), "refused": "input 3"}}),
    ]


CASES = causal_conv() + linear_attention() + gates()
