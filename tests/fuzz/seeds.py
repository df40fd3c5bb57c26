"""The inputs that each fuzz target starts from."""

import contextlib
import io
import re
import struct

import numpy as np
import onnx

import propfan
from onnxruntime_cases import CASES
from support import ROOT, parse_model
from support.onnx_cases import DATA, case_names, data_sets

LARGEST = 6000


# What ONNX's tests lack: plugins, ranks that depend on sizes, and sizes in floats. Each is a graph
# from float[n, 6, 4] x to y.
OTHERS = (
    "y, b, c, d = p.EfficientNMS_TRT<score_threshold = 0.1, iou_threshold = [0.5], max_output_boxes = 3>(x, x)",
    """u = Unsqueeze(x, two)  y, b, c, d = p.BatchedNMSDynamic_TRT<numClasses = 4, topK = 5, keepTopK = 3,
       isNormalized = 0, caffeSemantics = 0, scoreThreshold = 0.1, iouThreshold = 0.5>(u, x)""",
    """u = Unsqueeze(x, two)  y, b = p.TRTBatchedNMS<num_classes = 4, topk = 5, keep_topk = 3, score_threshold = 0.1,
       iou_threshold = 0.5>(u, x)""",
    "u = Reshape(x, grid)  y = p.grid_sampler<interpolation_mode = 0, padding_mode = 1, align_corners = 1>(u, u)",
    "u = Reshape(x, image)  m = Slice(u, one, two, one)  y = p.ModulatedDeformConv2d<stride = [1, 1]>(u, u, m, taps)",
    """v = Reshape(x, image)  p = Reshape(x, points)  w = ReduceSum<keepdims = 0>(p, last)
       y = p.MultiscaleDeformableAttnPlugin_TRT(v, levels, zero, p, w)""",
    "q = p.TRT_FP8QuantizeLinear(x, half)  y = p.TRT_FP8DequantizeLinear(q, half)",
    "s = Squeeze(x)  r = Relu(s)  y = Reshape(r, last)",
    """n = Shape<end = 1>(x)  c = Equal(n, one)  s = If(c) <then_branch = t () => (a) { a = Squeeze(x, zero) },
       else_branch = e () => (b) { b = Identity(x) }>  m = MatMul(s, square)  y = Softmax(m)""",
    "n = Shape(x)  f = Cast<to = 1>(n)  d = Mul(f, half)  c = Ceil(d)  i = Cast<to = 7>(c)  y = ConstantOfShape(i)",
    "n = Shape(x)  f = Cast<to = 1>(n)  d = Div(f, f)  r = Resize(x, , d)  y = MatMul(r, square)",
    """s = SequenceConstruct(x, square)  t = SequenceMap(s) <body = b (float[] a) => (float[] c) { c = Mul(a, half) }>
       y = SequenceAt(t, last)""",
    "a = MatMul(x, square)  b = MatMul(a, square)  c = MatMul(b, square)  s = Mul(c, c)  l = Log(s)  y = Sub(l, c)",
)


def other_models():
    constants = {"zero": [0], "one": [1], "two": [2], "last": [-1], "grid": [0, 3, 4, 2], "image": [0, 2, 3, 4]}
    constants |= {"points": [0, 1, 3, 1, 4, 2], "levels": [[1, 2]], "half": np.float32(0.5)}
    constants |= {"taps": np.ones((1, 2, 1, 1), np.float32), "square": np.full((4, 4), 300, np.float32)}
    for body in OTHERS:
        used = {name: value for name, value in constants.items() if re.search(rf"\b{name}\b", body)}
        yield parse_model(f"g (float[n, 6, 4] x) => (y) {{ {body} }}", used, {"": 21, "p": 1})
    for case in CASES:
        yield case.model()[0]


def models():
    yield from standard_models()
    yield from (model.SerializeToString() for model in other_models() if model.ByteSize() <= LARGEST)


def standard_models():
    """A few of ONNX's tests of each operator. Small integer inputs become constants, which the fuzzer can change."""
    counts = {}
    for name in case_names():
        path = DATA / name / "model.onnx"
        model = onnx.load(path)
        kind = tuple(node.op_type for node in model.graph.node)
        counts[kind] = counts.get(kind, 0) + 1
        if counts[kind] % 6 != 1 or re.search("expanded|real", name) or path.stat().st_size > LARGEST:
            continue
        yield model.SerializeToString()
        inputs, _ = next(data_sets(path.parent))
        small = {k: v for k, v in inputs.items() if getattr(v, "dtype", None) == np.int64 and v.size <= 8}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in small.items())
        for port in model.graph.input[:1]:
            for dim in port.type.tensor_type.shape.dim[:1]:
                dim.dim_param = "n"
        yield model.SerializeToString()


def engines():
    propfan.set_logger(lambda *_: None)
    yield (ROOT / "tests/data/format_1.engine").read_bytes()
    for model in models():
        with contextlib.suppress(propfan.Error):
            content = propfan.build(model, device="none", cache=False).to_bytes()
            offset, size = struct.unpack_from("<QQ", content, 16)
            if size <= LARGEST:
                yield content[offset : offset + size]


def tensors():
    x = np.arange(6).reshape(2, 3)
    for array in (x.astype("<f4"), x.astype(">i2").T, x.astype("U3"), x.astype("S2"), x > 1, np.float64(1)):
        for save in (np.save, np.savez, np.savez_compressed):
            file = io.BytesIO()
            save(file, array)
            yield file.getvalue()
    for array in (x.astype("f4"), x.astype("u1"), x.astype(str).astype(object)):
        yield onnx.numpy_helper.from_array(array, "x").SerializeToString()
        yield onnx.numpy_helper.from_list([array, array]).SerializeToString()
        yield onnx.numpy_helper.from_optional(array).SerializeToString()
    yield onnx.helper.make_tensor("x", onnx.TensorProto.INT4, [3], [1, 2, 3]).SerializeToString()


def tables():
    yield b"TRT-8600-EntropyCalibration2\nx: 3c010a14\r\na:b: 3D010A14\n"
    yield b"x 0.5\ny -1e3\n"
    yield b'{"x": {"lowest": -1, "highest": 2, "channels": [1, 2]}, "y": [[0], {"data": [1]}]}'
    yield b'{"CLS": "TensorsData", "data": {"x": {"lowest": {"data": [0]}, "highest": {"data": [1]}}}}'


def shapes():
    yield from (b"8x3 X 224", b"scalar", b"cuda:1", b"2*s0*min(512,s1)+3-1*div(s0+1,2)")
    yield b"select(less(v0,0),max(s1,1),broadcast(s1,s2))*equal(s0,1)"
    yield b"uint8,layout:nhwc,order:bgr,scale:1/255,mean:0.5,std:0.2:0.3:0.2,pitch:768"


SEEDS = {
    "onnx": models,
    "build": models,
    "engine": engines,
    "tensor": tensors,
    "calibration": tables,
    "shape": shapes,
}
