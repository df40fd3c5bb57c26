"""Memory at scale. With -s these print the figures of docs/reliability.md, build times among them."""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import propfan
from support import make_model, node, parse_model, random_array, scale_cases

pytestmark = pytest.mark.slow
MIB = 1 << 20

PROLOGUE = """
import json, numpy, propfan, re, time
def kibibytes(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def memory(field="VmRSS"): return kibibytes(field) << 10
start = memory()
"""


def measure(folder, script):
    """The value of `result` after the script has run in a process of its own."""
    command = [sys.executable, "-c", f"{PROLOGUE}{script}\nprint(json.dumps(result))"]
    variables = os.environ | {"PROPFAN_DEVICE": "cpu"}
    return json.loads(subprocess.check_output(command, cwd=folder, env=variables))


def layers(count):
    """Products, norms, views and residuals, each with its own weights."""
    nodes, constants = [], {"heads": [0, 4, 4], "flat": [0, 16]}
    for i in range(count // 8):
        constants |= {f"w{i}": random_array(16, 16) / 4, f"b{i}": random_array(16)}
        nodes += [node("MatMul", f"x{i} w{i}", f"a{i}"), node("Add", f"a{i} b{i}", f"c{i}")]
        nodes += [node("Reshape", f"c{i} heads", f"d{i}"), node("Softmax", f"d{i}", f"e{i}")]
        nodes += [node("Transpose", f"e{i}", f"f{i}", perm=[0, 2, 1]), node("Reshape", f"f{i} flat", f"g{i}")]
        nodes += [node("Add", f"g{i} x{i}", f"h{i}"), node("LayerNormalization", f"h{i} b{i}", f"x{i + 1}")]
    return nodes, f"x{count // 8}", constants


def chain(count):
    """Element-wise work that could all be one kernel."""
    return [node(("Sin", "Tanh", "Neg")[i % 3], f"x{i}", f"x{i + 1}") for i in range(count)], f"x{count}", {}


def fan(count):
    """Branches that are all alive at once."""
    constants = {f"w{i}": random_array(16) for i in range(count // 2)}
    nodes = [node("Mul", f"x0 {name}", f"a{name}") for name in constants]
    nodes += [node("Softmax", f"a{name}", f"b{name}") for name in constants]
    return [*nodes, node("Concat", [f"b{name}" for name in constants], "y", axis=1)], "y", constants


@pytest.mark.parametrize("make", [layers, chain, fan])
def test_memory_is_linear_in_the_nodes(tmp_path, make):
    script = """
began = time.process_time()
propfan.build("model.onnx", threads=1, cache=False).run({"x0": numpy.ones((1, 16), "f4")})
result = time.process_time() - began, memory("VmHWM") - start
"""
    peaks = []
    for count in (2000, 20_000):
        nodes, output, constants = make(count)
        model = make_model(nodes, {"x0": (np.float32, ["N", 16])}, {output: (np.float32, None)}, constants)
        onnx.save(model, tmp_path / "model.onnx")
        seconds, peak = measure(tmp_path, script)
        print(f"\n{make.__name__}, {count} nodes: {seconds:.2f} s of CPU time, {peak / MIB:.0f} MiB")
        peaks.append(peak)
    assert peaks[1] < 11 * peaks[0]


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_4_gb_of_weights_build_in_under_twice_that(tmp_path, precision):
    width, count = 4096, 64
    nodes = [node("MatMul", f"x{i} w{i}", f"x{i + 1}") for i in range(count)]
    port = (np.float32, ["N", width])
    model = make_model(nodes, {"x0": port}, {f"x{count}": port})
    size = count * width * width * 4
    with open(tmp_path / "weights", "wb") as file:
        for i in range(count):
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[width, width], data_location=1)
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            np.eye(width, k=i + 1, dtype=np.float32).tofile(file)  # moves each element i + 1 places on
    onnx.save(model, tmp_path / "model.onnx")
    script = f"""
engine = propfan.build("model.onnx", precision="{precision}")
y = engine.run({{"x0": numpy.eye(1, {width}, dtype="f4")}})["x{count}"]
result = memory("VmHWM"), int(y.argmax()), float(y.sum())
"""
    try:
        peak, place, total = measure(tmp_path, script)
    finally:
        (tmp_path / "weights").unlink()
    print(f"\n{precision}: {peak / MIB:.0f} MiB for {size / MIB:.0f} MiB of weights")
    assert (place, total) == (sum(range(count + 1)), 1)
    assert peak < 2 * size


def test_a_million_runs_leave_memory_flat(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 8] y, int64[2, ?] n) { p = MatMul(x, w)  y = Softmax(p)  n = NonZero(x) }"
    onnx.save(parse_model(text, {"w": random_array(8, 8)}), tmp_path / "model.onnx")
    script = """
engine = propfan.build("model.onnx", dims={"N": (1, 4, 8)})
inputs = [{"x": numpy.ones((rows, 8), "f4")} for rows in range(1, 9)]
result = []
for runs in (10_000, 1_000_000):
    for i in range(runs):
        engine.run(inputs[i % 8])
    result.append(memory())
"""
    before, after = measure(tmp_path, script)
    print(f"\n{before >> 10} KiB after 10,000 runs, {after >> 10} KiB after a million more")
    assert after - before < MIB


@pytest.mark.parametrize("make", scale_cases.CASES)
def test_an_operators_memory_follows_its_operands(tmp_path, make):
    script = """
inputs = dict(numpy.load("inputs.npz"))
engine = propfan.build("model.onnx", threads=1, cache=False)
open("/proc/self/clear_refs", "w").write("5")
before, times = memory(), []
for _ in range(3):
    began = time.process_time()
    engine.run(inputs)
    times.append(time.process_time() - began)
result = min(times), memory("VmHWM") - before
"""
    peaks = []
    for times in (1, 10):
        model, inputs = make(times)
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "inputs.npz", **inputs)
        seconds, peak = measure(tmp_path, script)
        print(f"\n{make.__name__}, {times} times the size: {seconds * 1000:.1f} ms of CPU time, {peak / MIB:.0f} MiB")
        peaks.append(peak)
    assert peaks[1] < 15 * max(peaks[0], 2 * MIB)


def free_gpu_memory():
    """Of the first GPU, whose context an engine must hold."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0 and driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


@pytest.mark.gpu
def test_the_same_on_a_gpu_that_nothing_else_uses():
    def build(make, times):
        model, inputs = make(times)
        shapes = {name: array.shape for name, array in inputs.items()}
        return propfan.build(model, device="cuda", shapes=shapes, tuning="never"), inputs

    with ThreadPoolExecutor() as pool:
        builds = {make: [pool.submit(build, make, times) for times in (1, 10)] for make in scale_cases.CASES}
    growth = {}
    for make, pair in builds.items():
        peaks = []
        for times, (engine, inputs) in zip((1, 10), (each.result() for each in pair), strict=True):
            # The driver hands out blocks of 2 MiB, so the mean of several contexts is more exact than one.
            before, contexts = free_gpu_memory(), [engine.make_context() for _ in range(8)]
            milliseconds = min(min(context.time(inputs, 1, 1)) for context in contexts)
            for context in contexts:
                context.run(inputs)
            peaks.append((before - free_gpu_memory()) / len(contexts))
            print(f"\n{make.__name__}, {times} times the size: {milliseconds:.3f} ms, {peaks[-1] / MIB:.0f} MiB")
            del contexts, context
        growth[make.__name__] = peaks[1] / max(peaks[0], 2 * MIB)
    assert max(growth.values()) < 15, growth
