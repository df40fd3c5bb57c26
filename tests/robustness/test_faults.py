"""Failed allocations, killed processes, full disks and races lose nothing, and the next call works."""

import os
import re
import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import propfan
from support import BUILD, assert_close, parse_model, random_array

WEIGHTS = random_array(256, 256, seed=0)
X = random_array(2, 256, seed=1)
SMALL = parse_model(
    """g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y, int64[4, ?] places) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters)
        p = MatMul(c, x)
        s = Softmax(p)
        y = Loop(two, , s) <body = step (int64 i, bool a, float[1, 2, 4, 4] v) => (bool b, float[1, 2, 4, 4] w) {
            b = Identity(a)
            w = Tanh(v)
        }>
        places = NonZero(x)
    }""",
    {"filters": random_array(2, 2, 3, 3, seed=2), "two": 2},
)


@pytest.mark.parametrize(
    ("device", "strides"),
    [
        ("reference", "499 101"),
        ("cpu", "997 499"),
        pytest.param("reference", "1 1", marks=pytest.mark.slow),
        # A build is an import, which is the same for every device, and then what a load does.
        pytest.param("cpu", "101 1", marks=pytest.mark.slow),
    ],
)
def test_each_allocation_may_fail(tmp_path, device, strides):
    onnx.save(SMALL, tmp_path / "model.onnx")
    command = [BUILD / "bin/propfan_failing_allocations", tmp_path / "model.onnx", device, *strides.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    stages = ["build", "load", "save", "run", "capability", "network", "descriptions", "files"]
    assert re.findall(r"(\w+): [1-9]\d* failed", result.stdout) == stages


@pytest.fixture
def folder(tmp_path, cache_dir, monkeypatch):
    """The working folder, with model.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(
        parse_model("g (float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }", {"w": WEIGHTS}), "model.onnx"
    )
    np.save("x.npy", X)
    cache_dir.mkdir()
    return tmp_path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def limit_files_to(size):
    def apply():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    return apply


def assert_runs(path):
    engine = (propfan.build if path.endswith(".onnx") else propfan.load)(path, device="cpu")
    assert_close(engine.run({"x": X})["y"], X @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize("written", [0, 100_000])
@pytest.mark.parametrize("cache", [False, True], ids=["save", "cache"])
def test_a_process_that_dies_in_a_write_leaves_no_trace(folder, cache, written):
    """The limit on a file's size kills it at an exact byte, with no chance to clean up."""
    propfan.build("model.onnx", device="none", precision="fp32", cache=False).save("old.engine")
    before = files_in(folder)
    script = (
        "import propfan, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        f"propfan.build('model.onnx', device='none', cache={cache}).save('old.engine')\n"
    )
    assert subprocess.call([sys.executable, "-Bc", script], preexec_fn=limit_files_to(written)) == -signal.SIGXFSZ
    assert files_in(folder) == before
    assert_runs("old.engine")
    assert_runs("model.onnx")


def test_a_full_disk_is_named(folder, cli):
    assert "No space left" in cli("build", "model.onnx", "-o", "/dev/full", status=2).stderr


@pytest.mark.parametrize("fault", ["full", "not a folder", "read-only"])
def test_a_cache_that_cannot_be_written_costs_only_the_cache(folder, cache_dir, fault):
    if fault == "not a folder":
        cache_dir.rmdir()
        cache_dir.write_text("mine")
    # Not even root can write there.
    variables = os.environ | ({"PROPFAN_CACHE_DIR": "/proc/self/fdinfo"} if fault == "read-only" else {})
    before = files_in(folder)
    command = [BUILD / "bin/propfan", "run", "model.onnx", "--device", "cpu", "--inputs", "x.npy", "--outputs", "y.npy"]
    subprocess.run(command, env=variables, preexec_fn=limit_files_to(10_000) if fault == "full" else None, check=True)
    assert_close(np.load("y.npy"), X @ WEIGHTS, atol=1e-3)
    os.remove("y.npy")
    assert files_in(folder) == before


def test_eight_processes_share_a_cache_and_a_destination_while_one_clears(folder, cache_dir):
    program = BUILD / "bin/propfan"
    for _ in range(2):
        commands = [[program, "build", "model.onnx", "--device", "cpu", "-o", "shared.engine"]] * 8
        commands.insert(5, [program, "cache", "clear"])
        processes = [subprocess.Popen(command) for command in commands]
        assert [process.wait() for process in processes] == [0] * 9
        assert_runs("shared.engine")
        assert_runs("model.onnx")
    assert not list(folder.rglob("*.tmp"))


def test_paths_may_have_spaces_and_accents(folder, cli):
    home = folder / "mes modèles (été)"
    home.mkdir()
    onnx.save(onnx.load("model.onnx"), home / "réseau 1.onnx", save_as_external_data=True, location="poids ü.bin")
    os.rename("x.npy", home / "entrée 1.npy")
    variables = {"PROPFAN_CACHE_DIR": str(home / "caché"), "LC_ALL": "C"}
    cli("build", home / "réseau 1.onnx", "-o", home / "moteur é.engine", env=variables)
    cli("run", home / "moteur é.engine", "--input", f"x={home}/entrée 1.npy", "--outputs", home / "sortie à.npz")
    assert_close(np.load(home / "sortie à.npz")["y"], X @ WEIGHTS, atol=1e-3)
    assert list((home / "caché").iterdir())


def test_an_engine_can_be_written_to_standard_output(folder):
    with open("piped.engine", "wb") as file:
        script = "import propfan; propfan.build('model.onnx', device='none').save('/dev/fd/1')"
        subprocess.run([sys.executable, "-c", script], stdout=file, check=True)
    assert_runs("piped.engine")
