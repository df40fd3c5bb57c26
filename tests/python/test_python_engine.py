"""Building, loading and describing engines from Python, and sharing them between threads."""

import functools
import inspect
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import assert_close, parse_model, random_array

WEIGHTS = random_array(4, 3, seed=1)
MODEL = parse_model(
    "g (float[batch, 4] x) => (float[batch, 3] z, float[batch, 3] a) { z = MatMul(x, w)  a = Relu(z) }", {"w": WEIGHTS}
)


def assert_works(engine, batch=2):
    x = random_array(batch, 4)
    assert_close(engine.run({"x": x}), {"z": x @ WEIGHTS, "a": np.maximum(x @ WEIGHTS, 0)})


def test_a_model_may_be_a_path_bytes_or_a_message(tmp_path):
    path, content = tmp_path / "modèle.onnx", MODEL.SerializeToString()
    path.write_bytes(content)
    for model in (path, str(path), content, bytearray(content), memoryview(content), MODEL):
        assert_works(propfan.build(model, device="cpu"))


def test_an_engine_loads_from_a_file_or_from_bytes(tmp_path, device):
    engine = propfan.build(MODEL, device=device)
    engine.save(tmp_path / "engine")
    for source in (tmp_path / "engine", engine.to_bytes()):
        loaded = propfan.load(source, device=device)
        assert loaded.device.startswith(device)
        assert_works(loaded, batch=5)


def test_a_pickle_works_in_another_process(device):
    engine, x = propfan.build(MODEL, device=device, cache={}, progress=lambda *_: None), random_array(5, 4)
    program = "import pickle, sys; e, x = pickle.load(sys.stdin.buffer); pickle.dump(e.run(x), sys.stdout.buffer)"
    answer = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps((engine, {"x": x})))
    assert_close(pickle.loads(answer), engine.run({"x": x}), 0, 0)


def test_a_pickle_keeps_the_options_that_were_given(monkeypatch):
    chosen = propfan.build(MODEL, device="cpu", max_batch_size=2, strict_shapes=True)
    pickles = [pickle.dumps(engine) for engine in (chosen, propfan.build(MODEL), chosen.clone("none"))]
    monkeypatch.setenv("PROPFAN_DEVICE", "reference")
    copies = list(map(pickle.loads, pickles))
    assert [engine.device for engine in copies] == ["cpu", "reference", "none"]
    assert_works(copies[0], batch=2)
    with pytest.raises(propfan.Error, match="range"):
        assert_works(copies[0], batch=3)


def test_an_engine_describes_itself():
    engine = propfan.build(MODEL, device="cpu", dims={"batch": (1, 8, 64)})
    assert engine.inputs == (propfan.Port("x", "tensor", False, np.float32, ("batch", 4), ((1, 4), (8, 4), (64, 4))),)
    assert [port.name for port in engine.outputs] == ["z", "a"]
    assert (engine.device, engine.precision) == ("cpu", "model")
    assert engine.weight_bytes >= WEIGHTS.nbytes
    assert "MatMul" in [layer.kind for layer in engine.layers]


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({"shapes": {"x": (5, 4)}}, [5, 5, 5]),
        ({"shapes": {"x": [(1, 4), (2, 4), (3, 4)]}}, [1, 2, 3]),
        ({"shapes": {"x": np.array([[1, 4], [2, 4], [3, 4]])}}, [1, 2, 3]),
        ({"dims": {"batch": 7}}, [7, 7, 7]),
        ({"max_batch_size": 9}, [1, 9, 9]),
    ],
)
def test_ranges(options, batches):
    assert [shape[0] for shape in propfan.build(MODEL, device="none", **options).inputs[0].range] == batches


def test_io_types():
    engine = propfan.build(MODEL, device="cpu", io={"x": "float16", "a": np.float16})
    outputs = engine.run({"x": random_array(2, 4, dtype=np.float16)})
    assert [array.dtype for array in outputs.values()] == [np.float32, np.float16]


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"precision": "fp7"}, "fp7"),
        ({"precision": 16}, "precision"),
        ({"shapes": {"x": "1x4"}}, "shapes"),
        ({"shapes": {"x": [(1, 4), (2, 4)]}}, "shapes"),
        ({"shapes": [(1, 4)]}, "shapes"),
        ({"dims": {"batch": (1, 8)}}, "dims"),
        ({"dims": {"batch": 1.5}}, "dims"),
        ({"dims": {"bacth": 1}}, "batch"),
        ({"io": {"x": "half-ish"}}, "io"),
        ({"threads": -1}, "threads"),
        ({"max_batch_size": 2**70}, "max_batch_size"),
        ({"tuning": "always"}, "if_needed"),
        ({"progress": True}, "progress"),
    ],
)
def test_a_wrong_option_is_named(options, mentions):
    with pytest.raises(propfan.Error, match=mentions) as caught:
        propfan.build(MODEL, **options)
    assert caught.value.code == "invalid_argument"


@pytest.mark.parametrize(
    ("function", "source", "code"),
    [
        (propfan.build, "missing.onnx", "io"),
        (propfan.build, b"\xff not a model", "invalid_model"),
        (propfan.build, None, "invalid_argument"),
        (propfan.build, "a\0b", "invalid_argument"),
        (propfan.load, b"not an engine", "invalid_engine"),
    ],
)
def test_errors_have_a_code_and_cross_processes(function, source, code):
    with pytest.raises(propfan.Error) as caught:
        function(source)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, str(copy)) == (code, str(caught.value))


def test_an_engine_works_after_a_refused_run():
    engine = propfan.build(MODEL, device="cpu")
    for inputs in ({}, {"y": random_array(2, 4)}, {"x": random_array(2, 5)}, [random_array(2, 4)], {0: 1}):
        with pytest.raises(propfan.Error):
            engine.run(inputs)
    assert_works(engine)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_from_progress_stops_the_build(exception, device):
    stages = []

    def stop(stage, done, total):
        stages.append(stage)
        raise exception

    with pytest.raises(exception):
        propfan.build(MODEL, device=device, progress=stop)
    assert len(stages) == 1
    assert_works(propfan.build(MODEL, device=device))


def test_ctrl_c_stops_a_build(device, tmp_path):
    """The model comes through a pipe, so the signal arrives inside the library, which has let go of the GIL."""
    program = f"""
import os, signal, sys, threading, propfan
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
def feed(model=sys.stdin.buffer.read()):
    with open("pipe", "wb") as pipe:
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        pipe.write(model)
os.mkfifo("pipe")
threading.Thread(target=feed).start()
stages = []
try:
    propfan.build("pipe", device="{device}", cache=False, progress=lambda *stage: stages.append(stage))
except KeyboardInterrupt:
    print("stopped after", stages)
"""
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, input=MODEL.SerializeToString(), cwd=tmp_path, timeout=120)
    assert output == b"stopped after []\n"


def test_other_threads_go_on_while_a_model_runs():
    nodes = "a = MatMul(x, x)  b = MatMul(a, x)  y = ReduceSum<keepdims = 0>(b)"
    engine = propfan.build(parse_model(f"g (float[256, 256] x) => (float y) {{ {nodes} }}"), device="reference")
    inputs, events = {"x": random_array(256, 256)}, []
    engine.run(inputs)
    started = threading.Lock()
    started.acquire()
    other = threading.Thread(target=lambda: started.acquire() and events.append("other"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the GIL changes hands only when it is given up
    try:
        other.start()
        started.release()
        for _ in range(100):
            if not events:
                engine.run(inputs)
        assert events == ["other"]
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_share_an_engine_or_a_context(device):
    engine = propfan.build(MODEL, device=device)
    with ThreadPoolExecutor(4) as pool:
        for runner in (engine, engine.make_context()):
            list(pool.map(assert_works, [runner] * 100, [1, 2, 3, 4, 5] * 20))


def test_a_seed_repeats_the_draws(device):
    model = parse_model("g (float[8] x) => (float[8] y) { y = RandomUniformLike(x) }")
    context = propfan.build(model, device=device).make_context()

    def draws(seed):
        context.seed(seed)
        return [context.run({"x": random_array(8)})["y"].tolist() for _ in range(2)]

    first = draws(1)
    assert first == draws(1) != draws(2**64 - 1)
    assert first[0] != first[1]


def test_time_gives_a_figure_for_each_run(device):
    times = propfan.build(MODEL, device=device).make_context().time({"x": random_array(2, 4)}, 3)
    assert len(times) == 3
    assert min(times) > 0


def test_the_public_functions_classes_and_methods_are_documented():
    public = {name: getattr(propfan, name) for name in propfan.__all__} | {"Predictor": propfan.ray.Predictor}
    for owner in filter(inspect.isclass, list(public.values())):
        for name, member in vars(owner).items():
            if name[0] != "_" and (
                inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
            ):
                public[f"{owner.__name__}.{name}"] = member
    assert "Engine.outputs" in public
    assert [name for name, member in public.items() if not member.__doc__] == []


def test_the_cpu_is_always_a_device():
    assert [info.problem for info in propfan.devices() if info.device == "cpu"] == [""]


def test_a_program_may_exit_while_it_holds_an_engine(device):
    program = f"""
import sys, propfan
engine = propfan.build(sys.stdin.buffer.read(), device="{device}", max_batch_size=1)
outputs = engine.run({{"x": [[1, 2, 3, 4]]}})
"""
    result = subprocess.run([sys.executable, "-c", program], input=MODEL.SerializeToString(), capture_output=True)
    assert result.returncode == 0, result.stderr
