"""Mixtures of experts."""

import numpy as np

from onnxruntime_cases.table import evaluate, in_half, real, reals, tokens, vary, whole
from support.operators import Dynamic

EXPERTS, HIDDEN, INNER = 6, 32, 64
ROUTED = {"input": tokens(HIDDEN), "router_probs": reals((10, EXPERTS), (3, EXPERTS)), "k": 2}
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
LIMITED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def by_the_schema(input, router_probs, k, activation_type, **given):
    """What ONNX Runtime has only on a GPU. Every expert sees every token."""

    def project(x, name):
        return x @ given[f"{name}_experts_weights"].mT + given.get(f"{name}_experts_bias", np.zeros((1, 1)))[:, None]

    gates = project(input.reshape(-1, HIDDEN), "fc1")
    if "fc3_experts_weights" in given:
        values = project(input.reshape(-1, HIDDEN), "fc3")
    else:
        gates, values = np.split(gates, 2, -1) if given.get("swiglu_fusion") == 2 else (gates, 1)
    if activation_type == "relu2":
        opened = np.maximum(gates, 0) ** 2
    elif activation_type == "geglu":
        opened = evaluate("Gelu", np.float32(gates), approximate="tanh")[0]
    else:
        limit = given.get("swiglu_limit", np.inf)
        opened, values = np.minimum(gates / (1 + np.exp(-gates)), limit), np.clip(values, -limit, limit)
    shares = evaluate("Softmax", router_probs)[0] * (router_probs >= np.sort(router_probs)[:, [-k]])
    return [np.einsum("te,eth->th", shares, project(opened * values, "fc2")).reshape(input.shape).astype(np.float32)]


def floats(name, width, depth):
    return {f"{name}_experts_weights": real(EXPERTS, width, depth) / 8, f"{name}_experts_bias": real(EXPERTS, width)}


def moe():
    base = ROUTED | floats("fc1", INNER, HIDDEN) | floats("fc2", HIDDEN, INNER)
    both = floats("fc1", 2 * INNER, HIDDEN)
    halves = both | {"swiglu_fusion": 2, "expected": by_the_schema}
    changes = {name: {"activation_type": name} for name in ("gelu", "silu", "identity")} | {
        "packed tokens": {"input": reals((10, HIDDEN), (3, HIDDEN)), "k": 1},
        "no biases": {"fc1_experts_bias": None, "fc2_experts_bias": None, "normalize_routing_weights": 1},
        "swiglu": both | SWIGLU,
        "limited": both | SWIGLU | LIMITED,
        "half": in_half(base),
        "squared": {"activation_type": "relu2", "expected": by_the_schema},
        "three products": floats("fc3", INNER, HIDDEN) | {"activation_type": "silu", "expected": by_the_schema},
        "geglu": halves | {"activation_type": "geglu"},
        "limited later": SWIGLU | halves | {"swiglu_limit": 0.7, "swiglu_limit_after_activation": 1},
        "sparse mixer": {"use_sparse_mixer": 1, "refused": "use_sparse_mixer"},
        "small enough to fuzz": {"input": tokens(4)} | floats("fc1", 4, 4) | floats("fc2", 4, 4),
    }
    return vary("MoE", base, changes)


def codes(name, width, depth, bits=4, block=None, zero_points=False):
    blocks = () if block is None else (depth // block,)
    packed = (width * bits // 8,) if block is None else (width, -(-blocks[0] * bits // 8))
    return {
        f"{name}_experts_weights": whole(0, 256, EXPERTS, width, depth * bits // 8, dtype=np.uint8),
        f"{name}_scales": real(EXPERTS, width, *blocks) / 2 ** (bits + 1),
        f"{name}_zero_points": whole(0, 256, EXPERTS, *packed, dtype=np.uint8) if zero_points else None,
    }


def decoded(**given):
    """For 4 bits with a scale and a zero point for each row."""

    def unpack(packed):
        return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1).astype(np.float32)

    for name in ("fc1", "fc2", "fc3"):
        centred = unpack(given[f"{name}_experts_weights"]) - unpack(given[f"{name}_zero_points"])[..., None]
        given[f"{name}_experts_weights"] = centred * given[f"{name}_scales"][..., None]
    return by_the_schema(**given)


def quantised_moe():
    def both(bits=4, width=2 * INNER, **layout):
        parts = codes("fc1", width, HIDDEN, bits, **layout) | codes("fc2", HIDDEN, INNER, bits, **layout)
        return parts | {"expert_weight_bits": bits, "block_size": layout.get("block")}

    base = ROUTED | SWIGLU | both() | {"normalize_routing_weights": 1}
    biases = {"fc1_experts_bias": real(EXPERTS, 2 * INNER), "fc2_experts_bias": real(EXPERTS, HIDDEN)}
    # On the CPU, ONNX Runtime normalises the softmax whatever the attribute says.
    third = codes("fc3", INNER, HIDDEN, zero_points=True) | {"fc3_experts_bias": real(EXPERTS, INNER)}
    third |= {"swiglu_fusion": 0, "normalize_routing_weights": 0, "expected": decoded}
    third |= {"expert_weight_bits": 8} | {f"fc{i}_expert_weight_bits": 4 for i in (1, 2, 3)}
    weighted = {"router_weights": Dynamic(abs(real(10, EXPERTS)), abs(real(3, EXPERTS)))}
    changes = {
        "limited": biases | LIMITED | {"quant_type": "int", "weights_prepacked": 0, "accuracy_level": 1},
        "8 bits": both(8),
        "2 bits": both(2),
        "zero points": both(zero_points=True),
        "blocks": both(block=16),
        "blocks with zero points": both(block=32, zero_points=True),
        "own weights": weighted,
        "own weights as they are": weighted | {"normalize_routing_weights": 0},
        "three products": both(width=INNER, zero_points=True) | third | {"swiglu_limit_after_activation": 0},
        "for a GPU": {"weights_prepacked": 1, "refused": "packed for a GPU"},
        "maybe for a GPU": {"input": tokens(HIDDEN, dtype=np.float16), "refused": "packed for a GPU"},
        "small floats": {"quant_type": "fp4", "refused": "quant_type"},
        "sparse mixer": {"use_sparse_mixer": 1, "refused": "use_sparse_mixer"},
    }
    changes["small enough to fuzz"] = {"input": reals((10, 4), (3, 4))} | codes("fc1", 8, 4) | codes("fc2", 4, 4)
    for scale in ("global_scale", "act_scale", "act_block_scale"):
        changes[scale] = {f"fc1_{scale}": real(EXPERTS), f"fc2_{scale}": real(EXPERTS), "refused": "input"}
    return vary("QMoE", base, changes)


CASES = moe() + quantised_moe()
