"""Attention, QAttention, MultiHeadAttention and the rotary embeddings."""

import numpy as np

from onnxruntime_cases.table import in_half, int32s, real, reals, tokens, vary, whole, wholes
from support.operators import Dynamic

MASKS = {
    "ends": int32s([5, 2], [2]),
    "ends of nothing": int32s([0, 9], [0]),
    "ends and starts": int32s([5, 4, 0, 1], [3, 1]),
    "keys": int32s([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], [[1, 1, 0]]),
    "keys padded at the left": int32s([[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]], [[0, 1, 1]]),
    "keys of other numbers": int32s([[2, -1, 1, 0, 0], [1, 0, 7, 1, 1]], [[1, -2, 0]]),
    "pairs": int32s([np.tri(5), np.eye(5)], [np.tri(3).T]),
}
BIASES = {
    "a bias": reals((2, 2, 5, 5), (1, 2, 3, 3)),
    "a bias for all sequences": reals((1, 2, 5, 5), (1, 2, 3, 3)),
    "a bias for all heads": reals((2, 1, 5, 5), (1, 1, 3, 3)),
}
PAST_MASK = int32s([[0, 1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 1, 1, 0]], [[1, 0, 1, 1]])


def masking(name):
    """A filter value near 0 shows what is added where, and leaves rows that are wholly masked their precision."""
    changes = {"scale": {"scale": 0.7}, "unidirectional": {"unidirectional": 1}, "masked": {name: MASKS["keys"]}}
    for label, mask in MASKS.items():
        changes[f"mask of {label}"] = {name: mask, "mask_filter_value": -2.0}
        changes[f"unidirectional mask of {label}"] = {name: mask, "mask_filter_value": -2.0, "unidirectional": 1}
    return changes


def with_past():
    past = {"past": reals((2, 2, 2, 4, 8), (2, 1, 2, 1, 8)), "outputs": ["present"]}
    return {
        "present": {"outputs": ["present"]},
        "past": past,
        "unidirectional past": past | {"unidirectional": 1},
        "masked past": past | {"unidirectional": 1, "mask_index": PAST_MASK},
        "shared buffer": {"past_present_share_buffer": 1, "refused": "buffer"},
        "rotation": {"do_rotary": 1, "refused": "do_rotary"},
    }


def attention():
    base = {"input": tokens(6), "weights": real(6, 48) / 3, "bias": real(48), "num_heads": 2}
    changes = masking("mask_index") | with_past() | {key: {"attention_bias": bias} for key, bias in BIASES.items()}
    changes |= {
        "narrower values": {"weights": real(6, 40) / 3, "bias": real(40), "qkv_hidden_sizes": [16, 16, 8]},
        "a bias and a mask": {"attention_bias": BIASES["a bias"], "mask_index": MASKS["ends"], "unidirectional": 1},
        "what only other modes read": {"rotary_embedding_dim": 32, "past_sequence_length": np.int32([2])},
        "mask of running totals": {"mask_index": int32s([4, 2, 0, 5, 10, 0, 5, 10], [2, 0, 3, 0, 3])},
        "mask of one column": {"mask_index": int32s([[1], [0]], [[1]]), "mask_filter_value": -2.0},
    }
    return vary("Attention", base, changes)


def quantised_attention():
    base = {
        "input": wholes(0, 256, (2, 5, 6), (1, 3, 6), dtype=np.uint8),
        "weight": whole(0, 256, 6, 48, dtype=np.uint8),
        "bias": real(48),
        "input_scale": np.float32(0.02),
        "weight_scale": np.float32(0.003),
        "input_zero_point": np.uint8(120),
        "weight_zero_point": np.uint8(130),
        "num_heads": 2,
    }
    changes = {
        "signed weights": {"weight": whole(-64, 64, 6, 48, dtype=np.int8), "weight_zero_point": np.int8(3)},
        "no zero points": {"input_zero_point": None, "weight_zero_point": None, "weight_scale": np.float32(3e-4)},
        "by column": {"weight_scale": real(48) / 300, "weight_zero_point": whole(99, 150, 48, dtype=np.uint8)},
    }
    return vary("QAttention", base, masking("mask_index") | with_past() | changes)


def multi_head_attention():
    base = {"query": tokens(16), "key": tokens(16), "value": tokens(16), "num_heads": 2}
    present = ["present_key", "present_value"]
    past = {name: reals((2, 2, 4, 8), (1, 2, 1, 8)) for name in ("past_key", "past_value")} | {"outputs": present}
    by_head = {name: reals((2, 2, 4, 8), (1, 2, 7, 8)) for name in ("key", "value")}
    one_token = {name: reals((2, 1, 16), (1, 1, 16)) for name in ("query", "key", "value")}
    changes = masking("key_padding_mask") | {key: {"attention_bias": bias} for key, bias in BIASES.items()}
    del changes["mask of ends and starts"], changes["unidirectional mask of ends and starts"]
    changes |= {
        "mask of running totals": {"key_padding_mask": int32s([4, 2, 0, 5, 10, 0, 5, 10], [2, 0, 3, 0, 3])},
        "bias": {"bias": real(48), "outputs": present},
        "narrower values": {"value": tokens(8), "bias": real(40)},
        "other lengths": {"query": reals((2, 2, 16), (1, 6, 16)), "unidirectional": 1},
        "keys by head": by_head | {"bias": real(48)},
        "unidirectional keys by head": by_head | {"unidirectional": 1},
        "past": past | {"bias": real(48)},
        "masked past": past | {"unidirectional": 1, "key_padding_mask": PAST_MASK},
        "one token": past | one_token | {"unidirectional": 1},
        "scores": past | {"outputs": [*present, "qk"]},
        "masked scores": {"key_padding_mask": MASKS["keys"], "attention_bias": BIASES["a bias"], "outputs": ["qk"]},
        "unidirectional scores": {"unidirectional": 1, "outputs": ["qk"]},
        "shared buffer": past | {"past_sequence_length": np.int32([1]), "refused": "buffer"},
        "beams": past | {"cache_indirection": whole(0, 1, 1, 1, 4), "refused": "buffer"},
    }
    return vary("MultiHeadAttention", base, changes)


def rotary_embedding():
    base = {
        "input": tokens(24),
        "position_ids": wholes(0, 20, (2, 5), (1, 3), dtype=np.int64),
        "cos_cache": real(20, 4),
        "sin_cache": real(20, 4),
    }
    by_head = {"input": reals((2, 3, 5, 8), (1, 3, 3, 8))}
    narrow = {"cos_cache": real(20, 2), "sin_cache": real(20, 2)}
    changes = {
        "interleaved": {"interleaved": 1},
        "heads": {"num_heads": 3, "scale": 1.0, "is_packed_batching": 0},
        "by head": by_head,
        "from an offset": {"position_ids": Dynamic([7], [0])},
        "from a scalar": by_head | {"position_ids": Dynamic(7, 0)},
        "a part": narrow | {"num_heads": 3, "rotary_embedding_dim": 4},
        "a part by head": narrow | by_head | {"num_heads": 3, "rotary_embedding_dim": 4, "interleaved": 1},
        "a part of the tables": {"num_heads": 3, "rotary_embedding_dim": 4},
        "half": in_half(base),
        "scale": {"scale": 2.0, "refused": "scale"},
        "packed": {"is_packed_batching": 1, "refused": "packed"},
    }
    multimodal = {"position_ids": wholes(0, 20, (3, 2, 5), (3, 1, 3), dtype=np.int64), "mrope_section": [1, 1, 2]}
    sections = {label: changes[label] for label in ("interleaved", "heads", "by head", "scale", "packed")}
    sections["every third"] = {"mrope_layout": 1, "mrope_section": [2, 1, 1]}
    sections["a part"] = changes["a part"] | {"mrope_section": [1, 0, 1]}
    return vary("RotaryEmbedding", base, changes) + vary(
        "MRotaryEmbedding", base | multimodal | {"num_heads": 3}, sections
    )


CASES = attention() + quantised_attention() + multi_head_attention() + rotary_embedding()
