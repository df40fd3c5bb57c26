"""Deadlines, cancelling and Ctrl-C end a run, and leave the context as it was."""

import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import propfan
from support import parse_model

COUNT = parse_model(
    """g (int64 trips, float[2] x) => (float[2] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c)
            w = Add(v, one)
        }>
    }""",
    {"one": np.float32(1)},
)
ENDLESS = {"trips": np.array(2**62), "x": np.zeros(2, np.float32)}
THREE = ENDLESS | {"trips": np.array(3)}


def code_of(run):
    with pytest.raises(propfan.Error, match="the run was") as caught:
        run()
    return caught.value.code


def test_a_timeout_holds_for_one_run(device):
    engine = propfan.build(COUNT, device=device)
    assert code_of(lambda: engine.run(ENDLESS, timeout=0.05)) == "timed_out"
    assert code_of(lambda: engine.run(THREE, timeout=0)) == "timed_out"
    assert engine.run(THREE)["y"].tolist() == [3, 3]
    assert engine.run(THREE, timeout=3600)["y"].tolist() == [3, 3]


def test_another_thread_cancels(device):
    context = propfan.build(COUNT, device=device).make_context()
    event = threading.Event()
    assert context.run(THREE, cancel=event)["y"].tolist() == [3, 3]
    threading.Timer(0.05, event.set).start()
    assert code_of(lambda: context.run(ENDLESS, cancel=event)) == "cancelled"
    assert code_of(lambda: context.run(THREE, cancel=event)) == "cancelled"
    assert context.run(THREE)["y"].tolist() == [3, 3]


def test_a_stopped_run_leaves_the_carried_values(device):
    context = propfan.build(COUNT, device=device).make_context()
    context.carry("y", "x")
    context.run(THREE)
    y = np.zeros(2, np.float32)
    assert code_of(lambda: context.enqueue({"trips": ENDLESS["trips"]}, {"y": y}, timeout=0.05)) == "timed_out"
    context.enqueue({"trips": np.array(2)}, {"y": y})
    context.wait()
    assert y.tolist() == [5, 5]


@pytest.mark.parametrize("options", [{"timeout": "1"}, {"timeout": float("nan")}, {"cancel": True}])
def test_a_wrong_argument_is_refused(options):
    with pytest.raises(propfan.Error, match=next(iter(options))):
        propfan.build(COUNT, device="reference").run(THREE, **options)


def test_the_command_takes_a_timeout(cli, tmp_path):
    onnx.save(COUNT, tmp_path / "model.onnx")
    np.savez(tmp_path / "endless.npz", **ENDLESS)
    result = cli("run", "model.onnx", "--inputs", "endless.npz", "--timeout", "0.1", "--outputs", "y.npz", status=2)
    assert "time limit of 0.1 s" in result.stderr
    assert not (tmp_path / "y.npz").exists()


def test_ctrl_c_stops_an_endless_loop(tmp_path):
    onnx.save(COUNT, tmp_path / "model.onnx")
    np.savez(tmp_path / "endless.npz", **ENDLESS)
    script = (
        "import numpy, os, propfan, signal, threading\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "engine, inputs = propfan.build('model.onnx', device='cpu'), dict(numpy.load('endless.npz'))\n"
        "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "engine.run(inputs)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr.split()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
