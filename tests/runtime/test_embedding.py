"""What a Python host can supply from memory: an allocator, and calibration tables."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import propfan
from support import assert_close, parse_model, random_array

WEIGHTS = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
MODEL = parse_model("g (float[n, 32] x) => (float[n, 32] y) { p = MatMul(x, w) y = Softmax(p) }", {"w": WEIGHTS})


def test_all_memory_comes_from_the_allocator_and_goes_back(device):
    torch = pytest.importorskip("torch") if device == "cuda" else None
    blocks = weakref.WeakValueDictionary()

    def allocator(size, where):
        if torch:
            return torch.empty(size, dtype=torch.uint8, device=where)
        block = np.empty(size + 1, np.uint8)
        blocks[id(block)] = block
        return block[1:]

    def in_use():
        return torch.cuda.memory_allocated() if torch else len(blocks)

    before = in_use()
    engine, plain = (propfan.build(MODEL, device=device, tuning="never", allocator=one) for one in (allocator, None))
    runs = [{"x": random_array(rows, 32)} for rows in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine.run, runs))
    assert in_use() > before
    del engine
    assert_close(results, [plain.run(inputs) for inputs in runs], rtol=0, atol=0)
    del results
    assert in_use() == before


def refuse(size):
    raise MemoryError("the pool is full")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (refuse, "the pool is full"),
        (lambda size: None, "got NoneType"),
        (lambda size: np.empty(3, np.uint8), "but gave 3 dense bytes on cpu"),
        (lambda size: np.frombuffer(bytes(size), np.uint8), "read-only"),
    ],
)
def test_a_fault_in_the_allocator_fails_only_that_run(fault, words):
    faults = []
    engine = propfan.build(MODEL, device="cpu", allocator=lambda n, _: faults[0](n) if faults else np.empty(n, "B"))
    inputs = {"x": random_array(5, 32)}
    faults.append(fault)
    with pytest.raises(propfan.Error, match=words):
        engine.run(inputs)
    faults.clear()
    assert_close(engine.run(inputs), propfan.build(MODEL, device="reference").run(inputs), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("format", "name"), [("json", "table.json"), ("tensorrt", "table.cache")])
def test_a_calibration_table_in_bytes_is_the_file(tmp_path, format, name):
    ranges = {"x": (-127.0, 127.0, ())}
    content = propfan.calibration_to_bytes(ranges, format)
    propfan.write_calibration(tmp_path / name, ranges)
    assert content == (tmp_path / name).read_bytes()
    assert propfan.read_calibration(content) == ranges
    engines = [propfan.build(MODEL, device="none", precision="int8", calibration=one) for one in (content, ranges)]
    assert engines[0].to_bytes() == engines[1].to_bytes()


def test_bad_bytes_and_formats_are_refused():
    with pytest.raises(propfan.Error, match="line 1 of the given table"):
        propfan.read_calibration(b"ranges.json")
    with pytest.raises(propfan.Error, match="format: expected one of"):
        propfan.calibration_to_bytes({"x": 1}, "yaml")


def test_a_large_result_on_the_cpu_keeps_its_memory_until_it_is_dropped():
    engine = propfan.build(MODEL, device="cpu")
    context, x = engine.make_context(), random_array(30000, 32)
    kept = context.run({"x": x})["y"][5:]
    expected, address = kept.copy(), context.run({"x": -x})["y"].ctypes.data
    other = np.ones_like(x)  # would take that memory if it had been freed
    last = context.run({"x": other})["y"]
    assert last.ctypes.data == address
    del engine, context
    assert_close(kept, expected, rtol=0, atol=0)
    assert_close(last, np.tile(last[0], (30000, 1)), rtol=0, atol=0)
