"""GroupQueryAttention. Most cases run a padded prompt, a token for sequences of two lengths, and several tokens."""

import numpy as np

from onnxruntime_cases.table import evaluate, in_half, int32s, real, reals, vary, wholes

PRESENT = ["present_key", "present_value"]


def steps(width):
    return reals((2, 5, width), (2, 1, width), (1, 3, width))


def caches(make=reals, width=16, lengths=(0, 6, 4)):
    shapes = [(batch, 2, length, width) for batch, length in zip((2, 2, 1), lengths, strict=True)]
    return {"past_key": make(*shapes), "past_value": make(*shapes)}


def without_padding(outputs, given):
    """Clears the rows of padded queries, and those of the caches that hold no token."""
    for sequence, last in enumerate(given["seqlens_k"].ravel()):
        queries = given["query_seqlens"][sequence] if "query_seqlens" in given else last + 1
        outputs["output"][sequence, queries:] = 0
        if "output_qk" in outputs:
            outputs["output_qk"][sequence, :, queries:] = 0
        held = last + 1
        while given.get("sliding_window_cache") and held > (capacity := given["past_key"].shape[2]):
            held -= capacity - given["local_window_size"] + 1
        for name in PRESENT:
            outputs[name][sequence, :, held:] = 0


def normalised_first(query, key, q_norm_weight, k_norm_weight, qk_norm_epsilon=1e-6, **given):
    """ONNX Runtime has the norms only on GPUs."""

    def normalised(x, gain, epsilon):
        heads = x.reshape(*x.shape[:2], -1, len(gain))
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * gain).reshape(x.shape)

    query = normalised(query, q_norm_weight, given.pop("q_norm_epsilon", qk_norm_epsilon))
    key = normalised(key, k_norm_weight, given.pop("k_norm_epsilon", qk_norm_epsilon))
    names = "value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache"
    operands = [given.pop(name) for name in names.split()]
    return evaluate("GroupQueryAttention", query, key, *operands, outputs=3, domain="com.microsoft", **given)


def quantised(dtype, bits, mode):
    def codes(*shapes):
        return wholes(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shapes, dtype=dtype)

    shape = (1, 2, 1, 16) if mode == "PER_CHANNEL" else (1,)
    scales = {name: (1 + abs(real(*shape))) / 2 ** (bits - 1) for name in ("k_scale", "v_scale")}
    return caches(codes, 2 * bits) | scales | {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}


BASE = caches() | {
    "query": steps(64),
    "key": steps(32),
    "value": steps(32),
    "seqlens_k": int32s([4, 2], [6, 3], [6]),
    "total_sequence_length": int32s(5, 7, 7),
    "num_heads": 4,
    "kv_num_heads": 2,
    "outputs": PRESENT,
}
ROTARY = {"do_rotary": 1, "cos_cache": real(20, 8), "sin_cache": real(20, 8)}
BIAS = {"attention_bias": reals((2, 4, 5, 5), (2, 1, 1, 7), (1, 4, 3, 7))}
SCORES = {"outputs": [*PRESENT, "output_qk"], "defined": without_padding}
NORMS = ROTARY | {"q_norm_weight": real(16), "k_norm_weight": real(16), "expected": normalised_first}
CHUNKS = caches(lengths=(9, 9, 9)) | {
    "query_seqlens": int32s([2, 5], [0, 1], [1]),
    "seqlens_k": int32s([5, 4], [6, 3], [6]),
    "total_sequence_length": int32s(9, 9, 9),
    "defined": without_padding,
}
SLIDING = caches(lengths=(4, 4, 4)) | {
    "sliding_window_cache": 1,
    "local_window_size": 3,
    "seqlens_k": int32s([4, 4], [9, 2], [12]),
    "total_sequence_length": int32s(5, 10, 13),
    "defined": without_padding,
}

CASES = vary(
    "GroupQueryAttention",
    BASE,
    {
        "packed": {"query": steps(128), "key": None, "value": None} | ROTARY,
        "no past": {"past_key": None, "past_value": None, "seqlens_k": int32s([4, 2], [0, 0], [2])}
        | {"total_sequence_length": int32s(5, 1, 3)},
        "room in the cache": caches(lengths=(9, 9, 9)) | {"defined": without_padding},
        "lengths as a column": {"seqlens_k": int32s([[4], [2]], [[6], [3]], [[6]])},
        "scale and softcap": {"scale": 0.7, "softcap": 1.5},
        "both ways": {"causal": 0},
        "window": {"local_window_size": 2, "defined": without_padding},
        "window of one": {"local_window_size": 1, "defined": without_padding},
        "smooth": {"smooth_softmax": 1},
        "not smooth": {"smooth_softmax": 0},
        "sink": {"head_sink": real(4)},
        "sink and softcap": {"head_sink": real(4), "softcap": 0.5, "smooth_softmax": 1},
        "bias": BIAS,
        "bias and softcap": BIAS | {"softcap": 0.5},
        "rotary": ROTARY,
        "interleaved": ROTARY | {"rotary_interleaved": 1},
        "tables that are not used": ROTARY | {"do_rotary": 0},
        "rotary part": ROTARY | caches(width=32) | {"query": steps(128), "key": steps(64), "value": steps(64)},
        "positions": ROTARY | {"position_ids": wholes(0, 12, (2, 5), (2, 1), (1, 3), dtype=np.int64)},
        "half": in_half(BASE | ROTARY),
        "scores": SCORES | {"qk_output": 1},
        "capped scores": SCORES | BIAS | {"qk_output": 1, "softcap": 0.5, "local_window_size": 2},
        "weights": SCORES | {"qk_output": 2, "head_sink": real(4)},
        "norms": NORMS | {"qk_norm_epsilon": 0.5},
        "norms with two epsilons": NORMS | {"q_norm_epsilon": 0.5, "k_norm_epsilon": 2.0},
        "padded chunks": CHUNKS | ROTARY,
        "padded chunks in a window": CHUNKS | {"local_window_size": 2},
        "sliding cache": SLIDING | ROTARY,
        "sliding cache with no slack": SLIDING | {"local_window_size": 4},
        "sliding cache of padded chunks": SLIDING | {"query_seqlens": int32s([2, 5], [0, 1], [2])},
        "sliding cache with a bias": SLIDING | BIAS | {"refused": "sliding cache"},
        "cache of 8 bits": quantised(np.int8, 8, "PER_TENSOR") | {"defined": without_padding},
        "cache of 8 bits by channel": quantised(np.int8, 8, "PER_CHANNEL") | ROTARY | {"defined": without_padding},
        "cache of 4 bits": quantised(np.uint8, 4, "PER_TENSOR") | {"defined": without_padding},
        "cache of 4 bits by channel": quantised(np.uint8, 4, "PER_CHANNEL") | {"defined": without_padding},
    },
)
