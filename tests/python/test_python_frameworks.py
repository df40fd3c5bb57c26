"""Tensors of PyTorch, CuPy and JAX go in and out with no copy, and on a GPU in the order of their streams."""

import contextlib
import os

import numpy as np
import pytest

import propfan
from support import assert_close, node_model, random_array
from support.packages import run_tests_with

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU


class NumPy:
    to_numpy = staticmethod(np.asarray)

    def tensor(self, array, device):
        return array

    def empty(self, size, device):
        return np.empty(size, np.uint8)


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.share = self.module.from_dlpack

    def tensor(self, array, device):
        return self.module.tensor(array, device=device)

    def empty(self, size, device):
        return self.module.empty(size, dtype=self.module.uint8, device=device)

    def address(self, tensor):
        return tensor.data_ptr()

    def to_numpy(self, tensor):
        return tensor.cpu().numpy()

    def stream(self):
        stream = self.module.cuda.Stream()
        return stream, self.module.cuda.stream(stream)

    def add_one_slowly(self, tensor):
        self.module.cuda._sleep(200_000_000)
        return tensor.add_(1)


class CuPy:
    SLOW = """extern "C" __global__ void add_one(float* x) {
        for (const long long start = clock64(); clock64() - start < 200000000;) {}
        x[threadIdx.x] += 1;
    }"""

    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.share, self.to_numpy = self.module.from_dlpack, self.module.asnumpy

    def tensor(self, array, device):
        return self.module.asarray(array)

    def empty(self, size, device):
        return self.module.empty(size, np.uint8)

    def address(self, tensor):
        return tensor.data.ptr

    def stream(self):
        stream = self.module.cuda.Stream(non_blocking=True)
        return stream, stream

    def add_one_slowly(self, tensor):
        self.module.RawKernel(self.SLOW, "add_one")((1,), (tensor.size,), (tensor,))
        return tensor


class Jax:
    def __init__(self):
        self.module = pytest.importorskip("jax")
        self.share, self.to_numpy = self.module.dlpack.from_dlpack, np.asarray

    def tensor(self, array, device):
        return self.module.device_put(array, self.module.devices(device)[0])

    def address(self, tensor):
        return tensor.unsafe_buffer_pointer()

    def add_one_slowly(self, tensor):
        identity = self.module.numpy.eye(8192)
        for _ in range(8):
            identity = identity @ identity
        return tensor + identity[0, 0]


def engine_on(device, **options):
    return propfan.build(node_model("Neg", {"x": (np.float32, ["rows", 6])}), device=device, **options)


@pytest.mark.parametrize("kind", [Torch, Jax], ids=["torch", "jax"])
def test_host_tensors_are_shared(kind):
    library, x = kind(), random_array(4, 6)
    y = engine_on("cpu").run({"x": library.tensor(x, "cpu")})["y"]
    assert_close(y, -x)
    assert library.address(library.share(y)) == y.ctypes.data


@pytest.mark.parametrize(
    ("kind", "device"), [(Torch, "cpu"), (Jax, "cpu"), (Torch, "cuda"), (CuPy, "cuda"), (Jax, "cuda")]
)
def test_enqueue_needs_no_memory_for_a_copy(kind, device):
    library, x, sizes = kind(), random_array(1 << 20, 6), [0]
    writable = library if kind is not Jax else CuPy() if device == "cuda" else NumPy()

    def allocate(size, _):
        sizes.append(size)
        return writable.empty(size, device)

    context = engine_on(device, dims={"rows": 4}, allocator=allocate).make_context()
    given, y = library.tensor(x, device), writable.tensor(np.zeros_like(x), device)
    for _ in range(3):  # a shape that recurs is captured in a graph
        context.enqueue({"x": given}, {"y": y})
        assert context.wait() == {"y": x.shape}
    assert_close(writable.to_numpy(y), -x)
    assert max(sizes) < x.nbytes


@pytest.mark.slow
def test_with_the_frameworks_installed():
    run_tests_with(
        "torch",
        __file__,
        "tests/python/test_python_tensors.py",
        "tests/integrations/test_distribution.py",
        "-k",
        "torch",
    )
    run_tests_with("jax", __file__, "-k", "jax")


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("kind", [Torch, CuPy, Jax])
def test_gpu_tensors_stay_on_the_gpu(kind, device):
    library, engine, x = kind(), engine_on(device), random_array(4, 6)
    y = engine.run({"x": library.tensor(x, device)})["y"]
    assert (y.shape, y.dtype, y.device) == ((4, 6), np.float32, "cuda:0")
    first, second = library.share(y), library.share(y)
    assert library.address(first) == library.address(second)  # which two copies could not have
    assert_close([y.numpy(), library.to_numpy(first), engine.run({"x": y})["y"].numpy()], [-x, -x, x])


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("kind", [Torch, CuPy, Jax])
def test_run_comes_after_the_work_that_writes_its_inputs(kind, device):
    library, engine = kind(), engine_on(device)
    x = library.tensor(np.zeros((4, 6), np.float32), device)
    for count in (1, 2, 3):  # the first compiles, which takes longer than the slow work
        with library.stream()[1] if hasattr(library, "stream") else contextlib.nullcontext():
            x = library.add_one_slowly(x)
            assert_close(engine.run({"x": x})["y"].numpy(), np.full((4, 6), -count, np.float32))


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("same_stream", [True, False])
@pytest.mark.parametrize("kind", [Torch, CuPy])
def test_enqueue_keeps_the_order_of_streams(kind, same_stream, device):
    library, context = kind(), engine_on(device).make_context()
    producer, producing = library.stream()
    consumer, consuming = (producer, producing) if same_stream else library.stream()
    x, y = (library.tensor(np.zeros((4, 6), np.float32), device) for _ in range(2))
    context.run({"x": x})
    for count in (1, 2, 3):
        with producing:
            context.enqueue({"x": library.add_one_slowly(x)}, {"y": y}, consumer)
        with consuming:
            assert_close(library.to_numpy(y), np.full((4, 6), -count, np.float32))
        assert context.wait() == {"y": (4, 6)}
