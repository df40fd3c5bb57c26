"""Repositories from `propfan deploy triton`, on a real Triton server on loopback."""

import importlib.util
import os
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import BUILD, ROOT, assert_close, make_model, node, oracle, parse_model, random_array
from support.packages import run, variables_of

VERSION = sysconfig.get_python_version()
DATA = ROOT / "tests/data"
BERT = DATA / "tiny_bert.dynamo.onnx"
TABLE = random_array(10, 4, seed=1)
MODELS = {
    "lookup": parse_model(
        """g (int64[n] ids) => (float[n, 4] rows, float16[n] first) {
            rows = Gather(table, ids)  column = Gather<axis = 1>(rows, zero)  first = Cast<to = 10>(column)
        }""",
        {"table": TABLE, "zero": np.int64(0)},
    ),
    "text": parse_model("g (string[n, 2] words) => (string[n, 2] twice) { twice = StringConcat(words, words) }"),
    "centred": parse_model(
        "g (float[n, 2] x) => (float[n, 2] y) { top = ReduceMax(x)  y = Sub(x, top) }",
    ),
    "flags": parse_model("g (bool[n, 3] x) => (bool[n, 3] y) { y = Not(x) }"),
    "whole": parse_model(
        """g (float[n] x, float limit) => (int64[1, m] places, float total) {
            above = Greater(x, limit)  places = NonZero(above)  total = ReduceSum<keepdims = 0>(x)
        }"""
    ),
}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    deploy = [BUILD / "bin/propfan", "deploy", "triton", "-o", folder / "repo"]
    run(*deploy, BERT, "--name", "bert", "--instances", "2", "--max-batch-size", "16")
    for name, model in MODELS.items():
        onnx.save(model, folder / f"{name}.onnx")
        run(*deploy, folder / f"{name}.onnx")

    run(*deploy, folder / "centred.onnx", "--name", "centred_by_8", "--max-batch-size", "8")

    plugin = folder / "libquantile.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT}/include", f"-L{BUILD}/lib", "-lpropfan"]
    run(os.environ["CXX"], ROOT / "examples/plugin/quantile.cpp", *flags, "-o", plugin)
    quantile = node("Quantile", "x", "y", domain="example", q=0.5)
    ports = {"x": (np.float32, ["n", 5])}, {"y": (np.float32, ["n"])}
    onnx.save(make_model([quantile], *ports, opset={"": 21, "example": 1}), folder / "median.onnx")
    run(*deploy, folder / "median.onnx", "--plugin", plugin)
    plugin.unlink()

    # This model waits for a full batch, so that a test decides which requests share one.
    run(*deploy, folder / "lookup.onnx", "--name", "patient", "--max-batch-size", "6")
    config = folder / "repo/patient/config.pbtxt"
    config.write_text(config.read_text().replace("microseconds: 100 ", "microseconds: 60000000 "))
    return folder / "repo"


@pytest.fixture(scope="module", params=[1, 2], ids=["numpy1", "numpy2"])
def numpy_version(request):
    return request.param


def server_variables(folder, numpy_version):
    """Triton's Python ignores PYTHONPATH: it is the first on the PATH, which gets this process's packages.

    Those of this environment bring NumPy 1, and those of the one under it NumPy 2.
    """
    paths = [path for path in sys.path if path and (numpy_version == 1 or not Path(path).is_relative_to(sys.prefix))]
    venv.create(folder, symlinks=True)
    (folder / f"lib/python{VERSION}/site-packages/tests.pth").write_text("\n".join(paths))
    library = f"lib/libpython{VERSION}.so.1.0"
    (folder / library).symlink_to(Path(sys.base_prefix, library))
    assert run(folder / "bin/python", "-c", "import numpy; print(numpy.__version__)").startswith(f"{numpy_version}.")
    return variables_of(folder / "bin/python") | {"LD_LIBRARY_PATH": str(folder / "lib")}


@pytest.fixture(scope="module")
def server(repository, numpy_version, tmp_path_factory):
    """The address for each protocol, and the log."""
    home = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"
    # The wheel has a stub for each Python, and leaves it to its user to put one beside the back end.
    folder = tmp_path_factory.mktemp("server")
    backend = folder / "backends/python"
    backend.mkdir(parents=True)
    for file in (*home.glob("backends/python/*"), *home.glob(f"python_backend_stubs/{VERSION}/*")):
        (backend / file.name).symlink_to(file)
    variables = server_variables(folder / "python", numpy_version)

    ports = dict(zip(("http", "grpc"), free_ports(2), strict=True))
    command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backend.parent}"]
    command += [f"--{name}-{key}" for name, port in ports.items() for key in (f"port={port}", "address=127.0.0.1")]
    command += [f"--allow-{service}=false" for service in ("metrics", "sagemaker", "vertex-ai")]
    command += ["--exit-on-error=false"]  # with NumPy 2, one model must fail to load
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, env=variables, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 300
        while "Started HTTPService" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield {name: f"127.0.0.1:{port}" for name, port in ports.items()} | {"log": log}
        process.terminate()
        assert process.wait(120) == 0, log.read_text()
    finally:
        process.kill()


class Client:
    """Connects for each call, so that threads can share it."""

    def __init__(self, protocol, address):
        self.api, self.address = getattr(tritonclient, protocol), address

    def infer(self, model, inputs, *outputs):
        tensors = [self.api.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in inputs.items()]
        for tensor, array in zip(tensors, inputs.values(), strict=True):
            tensor.set_data_from_numpy(array)
        with self.api.InferenceServerClient(self.address) as client:
            result = client.infer(model, tensors, outputs=list(map(self.api.InferRequestedOutput, outputs)))
        return {name: result.as_numpy(name) for name in outputs}


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    return Client(request.param, server[request.param])


def executions(server, model, at_least=0):
    """Triton counts a batch just after it has sent the responses, so this waits for a count that is due."""
    deadline = time.monotonic() + 30
    with tritonclient.http.InferenceServerClient(server["http"]) as client:
        while True:
            count = client.get_inference_statistics(model)["model_stats"][0]["execution_count"]
            if count >= at_least or time.monotonic() > deadline:
                return count
            time.sleep(0.05)


def test_bert_gives_pytorchs_result(client, server):
    inputs, expected = (dict(np.load(DATA / f"tiny_bert.3x17.{role}.npz")) for role in ("inputs", "outputs"))
    assert_close(client.infer("bert", inputs, *expected), expected)
    assert server["log"].read_text().count("Propfan runs bert_") == 2


def test_concurrent_clients_each_get_their_own_result(client):
    def request(number):
        ids = random_array(1 + number % 3, (9, 16)[number % 2], dtype=np.int64, seed=number)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    requests = list(map(request, range(96)))
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda inputs: client.infer("bert", inputs, "last_hidden_state"), requests))
    model = onnx.load(BERT)
    for inputs, result in zip(requests, results, strict=True):
        assert_close(result, oracle(model, inputs))


@pytest.mark.parametrize("last", [9, 10], ids=["good", "bad"])
def test_requests_share_a_batch_and_a_bad_one_fails_alone(client, server, last):
    requests = [np.array(ids) for ids in ([3], [1, 4, 1], [5, last])]
    before = executions(server, "patient")
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(client.infer, "patient", {"ids": ids[:, None]}, "rows", "first") for ids in requests]
    for ids, future in zip(requests, futures, strict=True):
        if ids.max() < len(TABLE):
            assert_close(future.result(), {"rows": TABLE[ids], "first": TABLE[ids, :1].astype(np.float16)}, 0, 0)
        else:
            assert future.exception().status() in ("400", "StatusCode.INVALID_ARGUMENT")
            assert "out of range" in future.exception().message()
    assert executions(server, "patient", at_least=before + 1) == before + 1


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("lookup", {"ids": np.zeros((1, 1), np.float32)}, "INT64"),
        ("lookup", {"ids": np.zeros((9, 1), np.int64)}, "batch-size must be <= 8"),
        ("bert", {"input_ids": np.ones((1, 5), np.int64)}, "attention_mask"),
        ("bert", {"input_ids": np.ones((1, 5), np.int64), "attention_mask": np.ones((1, 7), np.int64)}, "1x7"),
    ],
)
def test_bad_requests_leave_the_server_working(client, server, model, inputs, message):
    with pytest.raises(InferenceServerException, match=message):
        client.infer(model, inputs)
    assert_close(client.infer("lookup", {"ids": np.array([[2]])}, "rows")["rows"], TABLE[[2]])


def test_strings_work_or_name_the_cure(client, server, numpy_version):
    words = np.array([["naïve".encode(), b""], [b"\xff\0", b"b"]], object)
    if numpy_version == 1:
        assert client.infer("text", {"words": words}, "twice")["twice"].tolist() == (words + words).tolist()
        return
    assert "'words' holds strings: pip install 'numpy<2'" in server["log"].read_text()
    with pytest.raises(InferenceServerException, match="text"):
        client.infer("text", {"words": words}, "twice")


def test_booleans(client):
    x = np.array([[True, False, False], [False, True, False]])
    assert_close(client.infer("flags", {"x": x}, "y")["y"], ~x)


@pytest.mark.parametrize("model", ["centred", "centred_by_8"])
def test_clients_of_a_model_whose_rows_mix_never_share_a_run(client, server, model):
    requests = [random_array(2, 2, seed=number) + 100 * number for number in range(100)]
    before = executions(server, model)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda x: client.infer(model, {"x": x}, "y")["y"], requests))
    assert_close(results, [x - x.max() for x in requests], 0, 0)
    assert executions(server, model, at_least=before + len(requests)) == before + len(requests)


@pytest.mark.parametrize(("limit", "places"), [(1.5, [[0, 2]]), (9, [[]])])
def test_a_model_that_does_not_batch(client, limit, places):
    inputs = {"x": np.array([2, 1, 3], np.float32), "limit": np.array([limit], np.float32)}
    result = client.infer("whole", inputs, "places", "total")
    assert (result["places"].tolist(), result["total"].tolist()) == (places, [6])


def test_an_empty_input(client):
    inputs = {"x": np.zeros(0, np.float32), "limit": np.zeros(1, np.float32)}
    assert client.infer("whole", inputs, "total")["total"].tolist() == [0]


def test_a_plugin_travels_with_its_model(client):
    x = random_array(3, 5)
    assert_close(client.infer("median", {"x": x}, "y")["y"].ravel(), np.median(x, axis=1))
