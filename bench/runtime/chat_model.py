"""A language model with random weights, in the form that onnxruntime-genai's builder writes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HEAD_SIZE = 64
LONGEST = 4096
BLOCK = 32
WEIGHTS = ("float", "rounded", "int4")
"""Rounded ones are floats that bfloat16 holds, as in the float32 export of a model that was trained in that type."""
MICROSOFT = ("GroupQueryAttention", "MatMulNBits", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    groups: int
    vocabulary: int

    @property
    def packed_width(self) -> int:
        """Of the queries, keys and values together."""
        return (self.heads + 2 * self.groups) * HEAD_SIZE


LLAMA_1B = Shape(layers=16, width=2048, inner=8192, heads=32, groups=8, vocabulary=128256)
SMOLLM_135M = Shape(layers=30, width=576, inner=1536, heads=9, groups=3, vocabulary=49152)
TINY = Shape(layers=2, width=128, inner=256, heads=2, groups=1, vocabulary=512)


class _Writer:
    def __init__(self, dtype: type, weights: str) -> None:
        self.dtype, self.weights = dtype, weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.generator = np.random.default_rng(0)
        self.noise = self.generator.standard_normal(4_000_037, np.float32)

    def constant(self, values: Any) -> str:
        self.constants[name := f"constant_{len(self.constants)}"] = np.asarray(values)
        return name

    def random(self, *shape: int, gain: float = 1, mean: float = 0) -> str:
        noise = np.roll(self.noise, self.generator.integers(self.noise.size))
        values = (noise * gain + mean).astype(ml_dtypes.bfloat16 if self.weights == "rounded" else self.dtype)
        return self.constant(np.resize(values.astype(self.dtype), shape))

    def node(self, op_type: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        """Returns its first output."""
        outputs = outputs or (f"value_{len(self.nodes)}",)
        domain = "com.microsoft" if op_type in MICROSOFT else ""
        self.nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def dense(self, x: str, depth: int, width: int, outputs: tuple[str, ...] = ()) -> str:
        if self.weights != "int4":
            return self.node("MatMul", x, self.random(depth, width, gain=depth**-0.5), outputs=outputs)
        codes = self.constant(self.generator.integers(0, 256, (width, depth // BLOCK, BLOCK // 2), np.uint8))
        scales = self.random(width * depth // BLOCK, gain=0.2 * depth**-0.5)
        level = 4 if self.dtype is np.float32 else 0
        sizes = {"K": depth, "N": width, "bits": 4, "block_size": BLOCK, "accuracy_level": level}
        return self.node("MatMulNBits", x, codes, scales, outputs=outputs, **sizes)

    def add_and_norm(self, x: str, term: str, width: int) -> tuple[str, str]:
        normed, total = f"normed_{len(self.nodes)}", f"sum_{len(self.nodes)}"
        gain = self.random(width, gain=0.1, mean=1)
        self.node("SkipSimplifiedLayerNormalization", x, term, gain, outputs=(normed, "", "", total), epsilon=1e-5)
        return normed, total


def write(path: Path, shape: Shape, dtype: type, weights: str) -> None:
    w, width = _Writer(dtype, weights), shape.width
    element, port = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), helper.make_tensor_value_info
    inputs = [port("input_ids", TensorProto.INT64, ["batch", "new"])]
    inputs.append(port("attention_mask", TensorProto.INT64, ["batch", "total"]))
    outputs = [port("logits", element, ["batch", "new", shape.vocabulary])]

    angles = np.outer(np.arange(LONGEST), 500000.0 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    tables = [w.constant(turn(angles).astype(dtype)) for turn in (np.cos, np.sin)]
    last = w.node("Sub", w.node("ReduceSum", "attention_mask", w.constant([1]), keepdims=0), w.constant([1]))
    total = w.node("Gather", w.node("Shape", "attention_mask"), w.constant(1))
    lengths = [w.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    x = w.node("Gather", w.random(shape.vocabulary, width), "input_ids")
    normed = w.node("SimplifiedLayerNormalization", x, w.random(width, gain=0.1, mean=1), epsilon=1e-5)
    for layer in range(shape.layers):
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        inputs += [port(name, element, ["batch", shape.groups, "past", HEAD_SIZE]) for name in past]
        outputs += [port(name, element, ["batch", shape.groups, "total", HEAD_SIZE]) for name in present]
        operands = [w.dense(normed, width, shape.packed_width), "", "", *past, *lengths, *tables]
        heads = {"num_heads": shape.heads, "kv_num_heads": shape.groups, "do_rotary": 1}
        mixed = w.node("GroupQueryAttention", *operands, outputs=(f"mixed_{layer}", *present), **heads)
        normed, x = w.add_and_norm(x, w.dense(mixed, shape.heads * HEAD_SIZE, width), width)
        gate = w.dense(normed, width, shape.inner)
        inner = w.node("Mul", w.node("Mul", gate, w.node("Sigmoid", gate)), w.dense(normed, width, shape.inner))
        normed, x = w.add_and_norm(x, w.dense(inner, shape.inner, width), width)
    w.dense(normed, width, shape.vocabulary, outputs=("logits",))

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(w.nodes, "chat", inputs, outputs), ir_version=10, opset_imports=opsets)
    for name, values in w.constants.items():
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
