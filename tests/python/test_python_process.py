"""An engine in a long-lived process: the memory that it keeps, forks, and the exit."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import onnx
import pytest

import propfan
from support import make_model, node, parse_model, random_array

CONV = parse_model(
    "g (float[1, 32, h, w] x) => (y) { a = Conv<pads = [1, 1, 1, 1], group = 8>(x, k)  y = GlobalMaxPool(a) }",
    {"k": random_array(32, 4, 3, 3, seed=1)},
)
ENDLESS = parse_model(
    """g (int64 trips, float x) => (float y) {
        y = Loop(trips, , x) <body = step (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)  w = Neg(v) }>
    }"""
)
PROLOGUE = """
import os, signal, sys, threading, time, warnings, numpy, propfan
warnings.simplefilter("ignore")
os.environ["PROPFAN_LOG"] = "error"
engine = propfan.build("model.onnx", device="cpu")
def image(height, width): return {"x": numpy.ones((1, 32, height, width), "f")}
def trips(count): return {"trips": numpy.array(count), "x": numpy.array(1, "f")}
def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(folder, model, script):
    onnx.save(model, folder / "model.onnx")
    result = subprocess.run([sys.executable, "-c", PROLOGUE + script], cwd=folder, capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("by_call", [False, True])
def test_the_memory_of_a_burst_goes_back(by_call):
    blocks, together = weakref.WeakValueDictionary(), threading.Barrier(4)

    def allocate(size, _device):
        if size > 1 << 20:
            together.wait(20)  # so that each thread has a context of its own
        block = np.empty(size, np.uint8)
        blocks[id(block)] = block
        return block

    engine = propfan.build(CONV, device="cpu", allocator=allocate, tuning="never")
    burst = [threading.Thread(target=engine.run, args=[{"x": random_array(1, 32, 128, 128)}]) for _ in range(4)]
    for thread in burst:
        thread.start()
    for thread in burst:
        thread.join()
    assert sum(block.size for block in blocks.values()) > 8 << 20
    if by_call:
        engine.release_memory()
    else:
        for _ in range(600):
            engine.run({"x": np.ones((1, 32, 4, 4), np.float32)})
    assert sum(block.size for block in blocks.values()) < 1 << 20


def test_steady_runs_keep_their_memory():
    sizes = []

    def allocate(size, _device):
        sizes.append(size)
        return np.empty(size, np.uint8)

    engine = propfan.build(CONV, device="cpu", allocator=allocate, tuning="never")
    sizes.clear()
    for step in range(600):
        engine.run({"x": np.ones((1, 32, 4, 4 if step % 100 else 64), np.float32)})
    assert sum(size > 32 * 4 * 64 * 4 for size in sizes) == 1


def test_a_small_engine_reserves_few_addresses(tmp_path):
    model = parse_model("g (float[n, 128] x) => (y) { y = MatMul(x, w) }", {"w": random_array(128, 128)})
    script = """
def reserved(): return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
data, before = engine.to_bytes(), reserved()
engines = [propfan.load(data, device="cpu") for _ in range(20)]
assert reserved() - before < 20 * 8 << 20
"""
    run_script(tmp_path, model, script)


def test_a_child_works_whatever_another_thread_was_planning(tmp_path):
    script = """
context, stop = engine.make_context(), threading.Event()
def serve():
    for step in range(10**9):
        if stop.is_set(): return
        (context if step % 2 else engine).run(image(4 + step % 53, 4 + step % 47))
threading.Thread(target=serve).start()
try:
    for _ in range(40):
        time.sleep(0.003)
        in_child(lambda: (engine.run(image(61, 62)), context.run(image(62, 61))))
finally:
    stop.set()
"""
    run_script(tmp_path, CONV, script)


def test_a_fork_and_the_exit_do_not_wait_for_a_run_to_end(tmp_path):
    script = """
context = engine.make_context()
threading.Thread(target=context.run, args=[trips(2**62)], daemon=True).start()
time.sleep(0.1)
def work(): assert context.run(trips(3))["y"] == engine.run(trips(1))["y"] == -1
in_child(work)
"""
    run_script(tmp_path, ENDLESS, script)


@pytest.mark.parametrize(
    "work",
    [
        "engine.run(image(32, 32))",
        "propfan.build('model.onnx', device='cpu', cache=False, progress=lambda *_: time.sleep(0.001))",
    ],
    ids=["run", "build"],
)
def test_a_program_ends_while_daemon_threads_are_in_the_library(tmp_path, work):
    script = f"""
def serve():
    while True: {work}
for _ in range(3): threading.Thread(target=serve, daemon=True).start()
time.sleep(0.2)
"""
    run_script(tmp_path, CONV, script)


def test_a_folder_of_outputs_needs_few_file_handles(tmp_path):
    names = [f"y{index}" for index in range(300)]
    model = make_model([node("Split", "x", names, num_outputs=300)], {"x": (np.float32, [300])}, names)
    script = """
import resource, subprocess
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
command = [sys.executable, "-m", "propfan", "run", "model.onnx", "--outputs", "out"]
subprocess.run(command, check=True, capture_output=True)
"""
    run_script(tmp_path, model, script)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"output_{index}.pb" for index in range(300)}


def test_a_tensor_that_grows_in_a_loop_leaves_no_trail_and_settles():
    model = parse_model(
        """g (int64 trips, float[1, 262144] x) => (float y) {
          all = Loop(trips, , x) <body = b (int64 i, bool c, float[n, 262144] v) => (bool d, float[m, 262144] w) {
            d = Identity(c)  w = Concat<axis = 0>(v, x) }>
          y = ReduceSum<keepdims = 0>(all)
        }"""
    )
    blocks, sizes = weakref.WeakValueDictionary(), []

    def allocate(size, _device):
        sizes.append(size)
        block = blocks[len(sizes)] = np.empty(size, np.uint8)
        return block

    context = propfan.build(model, device="cpu", allocator=allocate).make_context()
    inputs = {"trips": np.array(39), "x": np.ones((1, 262144), np.float32)}
    for _ in range(3):
        before = len(sizes)
        assert context.run(inputs)["y"] == 40 * 262144
        assert sum(block.size for block in blocks.values()) < 3 * 40 << 20
    assert max(sizes[before:], default=0) < 1 << 20
