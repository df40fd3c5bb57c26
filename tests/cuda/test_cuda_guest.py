"""An engine shares its process with an application: its threads, streams, captures and forked workers."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import propfan
from support import ROOT, assert_close, decoders, node_model, oracle, parse_model, random_array, relative_error

pytestmark = pytest.mark.gpu

LONG = 2_000_000_000  # cycles; the tests ask whether such work is still pending, and time nothing
PER_THREAD_STREAM = 2


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def warnings():
    logged = []
    propfan.set_logger(lambda _, message: logged.append(message), "warning")
    yield logged
    propfan.set_logger(None)


@contextlib.contextmanager
def device_wide_waits(torch):
    """Another thread calls torch.cuda.synchronize() without a pause, and none of its calls may fail."""
    errors, stop = [], threading.Event()

    def wait():
        while not stop.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    torch.zeros(1, device="cuda")
    thread = threading.Thread(target=wait)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not errors


def products():
    graph = "g (float[n, 256] x) => (float[n, 256] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }"
    return parse_model(graph, {"w": random_array(256, 256) / 16}), (256,)


def convolution(channels, groups, axes):
    inputs = {"x": (np.float32, ["n", channels, *[12] * axes])}
    weights = {"w": random_array(channels, channels // groups, *[3] * axes) / 8}
    return node_model("Conv", inputs, constants=weights, group=groups), (channels, *[12] * axes)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("tactic", "make"),
    [
        ("generated", products),
        ("cublaslt", products),
        ("cudnn", lambda: convolution(64, 1, 2)),
        ("cudnn", lambda: convolution(60, 6, 2)),
        ("cudnn", lambda: convolution(12, 4, 3)),
    ],
)
def test_graphs_are_built_and_patched_beside_device_wide_waits(torch, warnings, monkeypatch, tactic, make, precision):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", tactic)
    model, shape = make()
    engine = propfan.build(model, device="cuda", precision=precision, tuning="never", dims={"n": (1, 8, 12)})
    context, kept = engine.make_context(), []
    with device_wide_waits(torch):
        for rows in np.repeat(range(1, 13), 4):
            x = random_array(rows, *shape)
            expected = oracle(model, {"x": x})["y"]
            kept += [torch.tensor(x, device="cuda"), torch.empty(expected.shape, device="cuda")]  # new addresses
            context.enqueue({"x": kept[-2]}, {"y": kept[-1]})
            context.wait()
            assert relative_error(kept[-1].cpu(), expected) < (1e-5 if precision == "fp32" else 3e-3)
    assert not warnings


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tuning_goes_on_beside_device_wide_waits(torch, warnings, precision):
    with device_wide_waits(torch):
        for model, _ in (products(), convolution(256, 4, 2), convolution(60, 6, 2)):
            propfan.build(model, device="cuda", precision=precision, dims={"n": 16}, cache=False)
    assert not warnings


def in_child(code, **variables):
    """What the code prints in a new process, as JSON."""
    header = f"import sys; sys.path[:0] = ['{ROOT}/tests', '{ROOT}/tests/cuda']\nfrom test_cuda_guest import *\n"
    command = [sys.executable, "-c", header + code]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, timeout=120))


def test_a_choice_that_was_made_without_cudnn_is_not_stored(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PROPFAN_CUDA_TACTIC", "cudnn|generated")
    other = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libm.so" in line)
    (tmp_path / "libcudnn.so.9").symlink_to(other)
    code = """said = []
propfan.set_logger(lambda _, message: said.append(message), "warning")
engine = propfan.build(convolution(256, 32, 2)[0], device="cuda", precision="fp16", dims={"n": 64}, cache=True)
print(json.dumps([next(layer.tactic for layer in engine.layers if layer.kind == "Conv"), " ".join(said)]))"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    tactic, said = in_child(code, LD_LIBRARY_PATH=path)
    assert tactic == "generated loops" and "libcudnn" in said and "plain loops" in said
    tactic, said = in_child(code)
    assert tactic.startswith("cudnn") and not said


def relu(device="cuda"):
    return propfan.build(parse_model("g (float[1024] x) => (float[1024] y) { y = Relu(x) }"), device=device)


def device_in_forked_worker():
    if os.fork() == 0:
        try:
            engine = relu("auto")
            assert_close(engine.run({"x": -np.ones(1024, np.float32)})["y"], np.zeros(1024, np.float32))
            print(json.dumps(engine.device), flush=True)
        except Exception as error:
            print(json.dumps(repr(error)), flush=True)
        finally:
            os._exit(0)
    assert os.wait()[1] == 0


def test_listing_the_devices_does_not_cost_a_forked_worker_its_gpu():
    assert in_child("assert propfan.devices()[1].memory_bytes\ndevice_in_forked_worker()") == "cuda:0"


def test_a_worker_that_was_forked_too_late_is_told_so():
    assert "forked after its parent had used CUDA" in in_child("relu()\ndevice_in_forked_worker()")


def test_a_worker_may_be_forked_where_no_gpu_is_visible():
    assert in_child("relu('auto')\ndevice_in_forked_worker()", CUDA_VISIBLE_DEVICES="") == "cpu"


def busy_stream(torch):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG)
    return stream


def test_a_pinned_input_does_not_wait_for_the_stream(torch):
    context, x, y = relu().make_context(), torch.randn(1024).pin_memory(), torch.empty(1024, device="cuda")
    context.enqueue({"x": x}, {"y": y})
    stream = busy_stream(torch)
    context.enqueue({"x": x}, {"y": y}, stream)
    assert not stream.query()
    context.wait()
    assert torch.equal(y.cpu(), x.relu())


def test_results_come_and_go_without_a_wait_for_other_streams(torch):
    engine, x = relu(), torch.randn(1024, device="cuda")
    addresses = {torch.from_dlpack(engine.run({"x": x})["y"]).data_ptr() for _ in range(3)}
    stream = busy_stream(torch)
    addresses |= {torch.from_dlpack(engine.run({"x": x})["y"]).data_ptr() for _ in range(3)}
    assert not stream.query()
    assert len(addresses) == 1


@pytest.mark.parametrize("shares_first", [False, True])
def test_a_dropped_result_is_not_overwritten_while_another_stream_reads_it(torch, shares_first):
    engine, ones, twos = relu(), torch.ones(1024, device="cuda"), torch.full((1024,), 2.0, device="cuda")
    for _ in range(2):
        result = engine.run({"x": ones})["y"]
    copy = torch.zeros(1024, device="cuda")
    stream = busy_stream(torch)
    if shares_first:
        result.record_stream(stream)
        result = torch.from_dlpack(result)
    with torch.cuda.stream(stream):
        copy.copy_(result if shares_first else torch.from_dlpack(result))
    del result
    later = [engine.run({"x": twos}) for _ in range(4)]
    torch.cuda.synchronize()
    assert torch.equal(copy, ones) and torch.equal(torch.from_dlpack(later[-1]["y"]), twos)


def counter():
    graph = "g (float[4] s, float[4] x) => (float[4] t, float[4] y) { t = Add(s, one)  y = Add(x, s) }"
    context = propfan.build(parse_model(graph, {"one": np.float32(1)}), device="cuda").make_context()
    context.bind("s", np.zeros(4, np.float32))
    context.carry("t", "s")
    return context


class Finished:
    """A tensor with no work pending, for the per-thread stream, which PyTorch refuses."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, stream=None, **options):
        return self.tensor.__dlpack__(stream=-1, **options)


def test_threads_that_take_turns_on_their_own_streams_see_each_others_state(torch):
    context, x, ys = counter(), torch.zeros(4, device="cuda"), [torch.zeros(4, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    driver, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    started, finished = threading.Event(), threading.Event()

    def step(y):
        context.enqueue({"x": Finished(x)}, {"y": Finished(y)}, PER_THREAD_STREAM)

    def step_late():
        driver.cuCtxSetCurrent(current)
        driver.cuLaunchHostFunc(ctypes.c_void_p(PER_THREAD_STREAM), ctypes.CDLL(None).usleep, ctypes.c_void_p(400_000))
        step(ys[1])
        started.set()
        finished.wait(20)

    step(ys[0])
    thread = threading.Thread(target=step_late)
    thread.start()
    assert started.wait(20)
    step(ys[2])
    torch.cuda.synchronize()
    finished.set()
    thread.join()
    assert [y[0].item() for y in ys] == [0, 1, 2]


def capture(torch, context, inputs, outputs):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    context.enqueue(inputs, outputs, stream)
    context.wait()
    with torch.cuda.graph(graph, stream=stream):
        context.enqueue(inputs, outputs, stream)
    return graph


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_would_stand_still_in_the_callers_graph_is_refused(torch):
    x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    with pytest.raises(propfan.Error, match="carries values"):
        capture(torch, counter(), {"x": x}, {"y": y})
    noise = propfan.build(parse_model("g (float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"), device="cuda")
    with pytest.raises(propfan.Error, match="random numbers"):
        capture(torch, noise.make_context(), {"x": x}, {"y": y})
    with pytest.raises(propfan.Error, match="not pinned"):
        capture(torch, relu().make_context(), {"x": torch.zeros(1024)}, {"y": torch.zeros(1024, device="cuda")})


def test_the_callers_graph_reads_its_pinned_input_again_after_other_shapes(torch):
    model, _ = products()
    context = propfan.build(model, device="cuda", tuning="never").make_context()
    x, y = torch.zeros(8, 256).pin_memory(), torch.empty(8, 256, device="cuda")
    graph = capture(torch, context, {"x": x}, {"y": y})
    context.run({"x": random_array(4096, 256)})
    context.release_memory()
    x.normal_()
    graph.replay()
    assert relative_error(y.cpu(), oracle(model, {"x": x.numpy()})["y"]) < 1e-5


def test_results_of_any_size_reach_the_host():
    """Small ones share pinned memory, which the largest does not fit in, and which a run that fails leaves free."""
    graph = """g (float[n] x, int64[1] i) => (float[n] a, bool[n] b, float[n] c, float[1] d) {
      a = Neg(x)  b = Less(x, a)  c = Add(x, x)  d = Gather(x, i)
    }"""
    context = propfan.build(parse_model(graph), device="cuda").make_context()
    earlier = []
    for count in (3, 100_001, 300_001, 5):
        x = random_array(count)
        with pytest.raises(propfan.Error, match="ind"):
            context.run({"x": x, "i": np.array([count])})
        earlier.append((x, context.run({"x": x, "i": np.array([2])})))
    for x, results in earlier:
        for actual, expected in zip(results.values(), (-x, x < 0, 2 * x, x[2:3]), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_steps_give_back_what_a_long_prompt_took(torch, monkeypatch):
    """Each cache is large enough to take the block that the prompt's logits have left."""
    monkeypatch.setattr(decoders, "TOKENS", 50_000)
    monkeypatch.setattr(decoders, "HEAD", 128)
    monkeypatch.setattr(decoders, "WIDTH", 128 * decoders.HEADS)
    model = decoders.concat()
    engine = propfan.build(
        model, device="cuda", allocator=lambda size, device: torch.empty(size, dtype=torch.uint8, device=device)
    )
    gpu, cpu = engine.make_context(), propfan.build(model, device="cpu").make_context()
    for context in (gpu, cpu):
        context.carry_cache()
    before, taken = torch.cuda.memory_allocated(), []
    for inputs in decoders.conversation([600, 1, 1, 1]):
        assert relative_error(gpu.run(inputs)["logits"], cpu.run(inputs)["logits"]) < 1e-4
        taken.append(torch.cuda.memory_allocated() - before)
    assert taken[0] > 600 * 50_000 * 4 and max(taken[1:]) < 16 << 20
