"""Small models and samples for the tests of reduced precision."""

import re

import numpy as np
import onnx

from support.models import make_model, node
from support.paths import ROOT


def _weights(random, *shape, depth):
    return (random.standard_normal(shape) * np.sqrt(2 / depth)).astype(np.float32)


def residual_network():
    """A stem, max pooling, two residual blocks (the second with a convolution as its shortcut) and a classifier."""
    random = np.random.default_rng(0)
    nodes, constants = [], {}

    def conv(name, source, inputs, outputs, size):
        constants[f"{name}.w"] = _weights(random, outputs, inputs, size, size, depth=inputs * size * size)
        constants[f"{name}.b"] = _weights(random, outputs, depth=200)
        nodes.append(node("Conv", f"{source} {name}.w {name}.b", f"{name}.y", name=name, pads=[size // 2] * 4))

    def add(op_type, inputs, name, **attributes):
        nodes.append(node(op_type, inputs, f"{name}.y", name=name, **attributes))

    conv("stem", "x", 16, 32, 3)
    add("Relu", "stem.y", "stem/relu")
    add("MaxPool", "stem/relu.y", "pool", kernel_shape=[2, 2], strides=[2, 2])
    for block, source, width in [("one", "pool.y", 32), ("two", "one/out.y", 64)]:
        if width != 32:
            conv(f"{block}/shortcut", source, 32, width, 1)
        conv(f"{block}/a", source, 32, 32, 3)
        add("Relu", f"{block}/a.y", f"{block}/relu")
        conv(f"{block}/b", f"{block}/relu.y", 32, width, 1)
        add("Add", f"{block}/b.y {source if width == 32 else f'{block}/shortcut.y'}", f"{block}/sum")
        add("Relu", f"{block}/sum.y", f"{block}/out")
    add("GlobalAveragePool", "two/out.y", "mean")
    add("Flatten", "mean.y", "flat")
    constants["head.w"] = _weights(random, 16, 64, depth=64)
    nodes.append(node("Gemm", "flat.y head.w", "y", name="head", transB=1))
    return make_model(nodes, {"x": (np.float32, ["N", 16, 12, 12])}, {"y": (np.float32, ["N", 16])}, constants)


def images(count, seed=1):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal((2, 16, 12, 12), np.float32)} for _ in range(count)]


def dense_layers(*gains):
    """Products of width 32 named dense0, dense1, …, each with weights that multiply magnitudes by its gain."""
    random = np.random.default_rng(0)
    names = ["x", *(f"h{i}" for i in range(len(gains) - 1)), "y"]
    nodes = [node("MatMul", [names[i], f"w{i}"], names[i + 1], name=f"dense{i}") for i in range(len(gains))]
    constants = {f"w{i}": _weights(random, 32, 32, depth=64) * np.float32(gain) for i, gain in enumerate(gains)}
    return make_model(nodes, {"x": (np.float32, ["N", 32])}, {"y": (np.float32, ["N", 32])}, constants)


def rows(count, seed=1):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal((64, 32), np.float32)} for _ in range(count)]


def in_layout(planes, layout):
    """An NCHW array as "nchw", "nhwc", or with blocks of channels as in "nchw4"."""
    if layout in ("nchw", "nhwc"):
        return planes if layout == "nchw" else np.ascontiguousarray(np.moveaxis(planes, 1, -1))
    block, (count, channels, height, width) = int(layout[4:]), planes.shape
    blocks = np.zeros((count, -(-channels // block), height, width, block), planes.dtype)
    for channel in range(channels):
        blocks[:, channel // block, :, :, channel % block] = planes[:, channel]
    return blocks


def quantised_by_onnx_runtime(path, form, activations, per_channel):
    """The residual network as "QDQ" or "QOperator", with zero points."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter(images(4))

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(
        residual_network(),
        path,
        Reader(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        # Seven bits keep ONNX Runtime's own sums from saturating on a processor without VNNI.
        reduce_range=form == "QOperator",
    )
    return onnx.load(path)


def tiny_bert(exporter="dynamo"):
    """The model and one sample."""
    data = ROOT / "tests/data"
    return onnx.load(data / f"tiny_bert.{exporter}.onnx"), [dict(np.load(data / "tiny_bert.3x17.inputs.npz"))]


def save_case(folder, model, samples):
    """Writes model.onnx and samples/."""
    onnx.save(model, folder / "model.onnx")
    (folder / "samples").mkdir()
    for index, sample in enumerate(samples):
        np.savez(folder / "samples" / f"{index}.npz", **sample)


def product_types(engine):
    """The result type of each product of an engine on the reference device or on none, by its first node."""
    products = [layer for layer in engine.layers if layer.kind in ("Conv", "MatMul")]
    return {layer.sources[0]: re.search(r"-> (\w+)", layer.detail)[1] for layer in products}
