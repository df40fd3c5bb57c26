"""`torch.compile(backend="propfan")` and `propfan.pytorch.build`, against eager PyTorch."""

import copy
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import propfan
from propfan import _torch_gpu_checksums, _torch_runner
from propfan._torch_weights import Watch

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", "cuda"]),
    pytest.mark.filterwarnings("error:Propfan leaves"),
]


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """Weak references to the engines that are built. Gradients are off, and so is TF32 in the eager results."""
    made = []

    def build(*arguments, **options):
        made.append(weakref.ref(engine := propfan.build(*arguments, **options)))
        return engine

    monkeypatch.setattr(_torch_runner, "build", build)
    monkeypatch.setattr(_torch_runner, "_noticed", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def small(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 1))
    return model.eval().to(device)


def images(device, batch=2, size=9):
    return torch.randn(batch, 3, size, size, device=device)


def compiled(model, **options):
    return torch.compile(model, backend="propfan", **options)


def assert_close(got, expected, **options):
    torch.testing.assert_close(got, expected, **({"rtol": 1e-3, "atol": 1e-4} | options))


@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (True, 1)])
def test_dynamic_shapes_do_not_rebuild(dynamic, count, device, builds):
    model = small(device)
    fast = compiled(lambda x: model(x).reshape(x.shape[0], -1) / x.shape[2], dynamic=dynamic)
    for batch, size in [(2, 9), (5, 12), (4, 7), (7, 20), (2, 9)]:
        x = images(device, batch, size)
        assert_close(fast(x), model(x).reshape(batch, -1) / size)
    assert len(builds) == count
    assert len(builds[-1]().inputs) == 1  # parameters and buffers are built in


def test_numbers_as_arguments(device, builds):
    def function(x, count, scale):
        return (x[:count] + count) * scale, count + 1

    fast, x = compiled(function), torch.randn(9, 2, device=device)
    for count, scale in [(2, 0.5), (3, 0.5), (5, 0.5), (5, 2.5), (4, 3.5)]:
        assert_close(fast(x, count, scale), function(x, count, scale))
    assert builds


def test_a_float_that_is_an_attribute_is_compiled_in(device, builds):
    fast, x = compiled(nn.functional.leaky_relu, dynamic=True), torch.randn(9, device=device)
    for slope in (0.5, 0.25, 0.5):
        assert_close(fast(x, slope), nn.functional.leaky_relu(x, slope))
    assert len(builds) == 2


def swap_data(model):
    model[1].weight.data, model[1].bias.data = model[1].bias.data, model[1].weight.data


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[0].weight.data[1, 1].add_(1),
    "new data": lambda model: setattr(model[4].bias, "data", model[4].bias + 1),
    "swapped data": swap_data,
    "new parameter": lambda model: setattr(model[4], "bias", nn.Parameter(model[4].bias + 1)),
    "buffer": lambda model: model[1].running_mean.add_(1),
    "state": lambda model: model.load_state_dict(small("cpu").state_dict()),
}


def test_changed_weights_are_never_stale(device, builds):
    model, x = small(device), images(device)
    fast, other = compiled(model), compiled(lambda x: model(x) + 1)
    for name, change in [("none", lambda _: None), *CHANGES.items()]:
        change(model)
        expected = copy.deepcopy(model)(x)
        assert_close(fast(x), expected, msg=name)
        assert_close(other(x), expected + 1, msg=name)
    count = len(builds)
    model[0].weight.data_ptr()
    model(x)
    assert_close(fast(x), expected)
    assert len(builds) == count


def test_weights_that_change_at_every_call_end_in_pytorch(device, builds):
    model, x = nn.Linear(4, 4).to(device), torch.ones(4, device=device)
    fast = compiled(model)
    with pytest.warns(UserWarning, match="change at every call"):
        for _ in range(12):
            model.bias.add_(1)
            assert_close(fast(x), model(x))
    assert len(builds) == 9


def test_frozen_weights_are_not_read(device, builds, monkeypatch):
    monkeypatch.setattr(_torch_runner, "Watch", None)
    model, x = small(device), images(device)
    fast = compiled(model, options={"frozen_weights": True})
    for _ in range(2):
        assert_close(fast(x), model(x))
    assert len(builds) == 1


def test_a_mapped_checkpoint_is_watched(tmp_path, device):
    model, x = small(device), images(device)
    np.ones(4, np.float32).tofile(tmp_path / "bias")
    model[4].bias.data = torch.from_file(str(tmp_path / "bias"), size=4).to(device)
    state, fast = model.state_dict(), compiled(model)
    first = fast(x)
    state["4.weight"].zero_()
    state["4.bias"].add_(1)
    assert_close(fast(x), torch.full_like(first, 2))


@pytest.mark.parametrize("offset", [0, 3])
def test_any_change_of_any_bytes_shows(offset, device):
    count = 1_200_001  # many chunks, and a last word that is partly filled
    weight = torch.randn(offset + count, device=device).half()[offset:]
    others = [torch.randn(5, 3, device=device).T, torch.empty(0, device=device), torch.tensor(True, device=device)]
    changes = [lambda at=at: weight.view(torch.int16)[at].bitwise_xor_(1) for at in (0, 4095, 4096, 700_000, -1)]
    changes += [weight.neg_, lambda: weight[8:24].copy_(weight[8:24].roll(8)), lambda: weight.copy_(weight.roll(4096))]
    for change in [*changes, lambda: others[0][-1, -1].add_(1), others[2].logical_not_]:
        watch = Watch(tensors := [*others, weight], threads=2)
        assert watch.start(tensors) and watch.finish()
        change()
        assert not (watch.start(tensors) and watch.finish())


def test_the_kernel_for_checksums_compiles(device):
    for capability in [(7, 5), (9, 0), (12, 0)]:
        assert b"checksums" in _torch_gpu_checksums.compile_kernel(capability).raw


def test_a_large_table_is_read_in_place(device, builds):
    model = nn.Sequential(nn.Embedding(20000, 64), nn.Linear(64, 8)).to(device)
    fast, x = compiled(model), torch.tensor([[3, 19999]], device=device)
    for _ in range(2):
        assert_close(fast(x), model(x))
        model[0].weight[3].add_(1)
    assert len(builds) == 1 and builds[0]().weight_bytes < 10000


def through_an_address(model):
    address, new = model[4].bias.data_ptr(), np.zeros(1, np.float32)

    def write():
        new[0] += 1
        if model[4].bias.is_cuda:
            upload = ctypes.CDLL("libcuda.so.1").cuMemcpyHtoD_v2
            assert upload(ctypes.c_void_p(address), ctypes.c_void_p(new.ctypes.data), ctypes.c_size_t(4)) == 0
        else:
            ctypes.memmove(address, new.ctypes.data, 4)

    return write


def through_an_array(model):
    array = model[0].weight.detach().numpy()
    return lambda: np.add.at(array, (1, 2, 0, 1), 1)


def through_dlpack(model):
    foreign = torch.from_dlpack(model[4].bias.detach())  # with a storage of its own, as another library's tensor has
    return lambda: foreign[2].add_(1)


def through_lent_memory(model):
    owner = model[4].bias.detach().clone()
    model[4].bias.data = torch.from_dlpack(owner)
    return lambda: owner[2].add_(1)


def by_a_replay(model):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model[4].bias[1].add_(1)
    return lambda: graph.replay()


@pytest.mark.parametrize("is_prepared_first", [True, False])
def test_writes_that_go_around_pytorch_are_noticed(is_prepared_first, device):
    own = through_an_array if device == "cpu" else by_a_replay
    for prepare in (through_an_address, through_dlpack, through_lent_memory, own):
        model, x = small(device), images(device)
        fast = compiled(model)
        if not is_prepared_first:
            fast(x)
        write = prepare(model)
        for _ in range(2):
            fast(x)
            before = fast(x)
            write()
            after = fast(x)
            assert not torch.equal(before, after)
            assert_close(after, copy.deepcopy(model)(x))


def test_a_replay_that_writes_no_weight_builds_nothing(device, builds):
    model, x = small(device), images(device)
    fast = compiled(model)
    expected = fast(x)
    write = by_a_replay(small(device)) if device == "cuda" else lambda: None
    for _ in range(3):
        write()
        assert_close(fast(x), expected)
    assert len(builds) == 1


def test_an_index_out_of_range_is_reported(device):
    fast = compiled(table := nn.Embedding(5, 8).to(device))
    good, bad = torch.tensor([[1, 4], [1, 5]], device=device)
    with pytest.raises(propfan.Error, match="index"):
        fast(bad)
    assert_close(fast(good), table(good))
    with pytest.raises(propfan.Error, match="in an earlier call: .*index" if device == "cuda" else "index"):
        fast(bad).cpu()
        fast(good)
    assert_close(fast(good), table(good))


def test_modules_of_one_class_have_an_engine_each(device, builds):
    models, x = [small(device), small(device)], images(device)
    with torch.inference_mode():
        for model in models * 2:
            assert_close(compiled(model)(x), model(x))
    assert len(builds) == 2
    weight = torch.multiprocessing.reductions.StorageWeakRef(models[1][0].weight.untyped_storage())
    del models, model
    gc.collect()
    assert weight.expired() and builds[1]() is None


def test_results_have_eagers_strides_and_share_its_memory(device, builds):
    model = small(device).to(memory_format=torch.channels_last)

    def function(x):
        y = model(x)
        return y, y[:, 0], x[1:], y.sum(1).transpose(0, 2) * 2, None, x

    x = images(device).contiguous(memory_format=torch.channels_last)
    got = compiled(function, fullgraph=True)(x)
    assert_close(got, function(x), check_stride=True)
    got[0].zero_()
    assert not got[1].any() and got[2].data_ptr() == x[1:].data_ptr() and len(builds) == 1


def test_sizes_that_depend_on_data(device, builds):
    def function(x):
        return x[x > 0] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function, fullgraph=True)
        for _ in range(3):
            assert_close(fast(x := torch.randn(20, device=device)), function(x))
    assert len(builds) == 1


@pytest.mark.parametrize("how", ["float16", "bfloat16", "option", "autocast"])
def test_half_precision(how, device, builds):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).to(device), torch.randn(4, 32).to(device)
    if how.endswith("float16"):
        model, x = model.to(getattr(torch, how)), x.to(getattr(torch, how))
    with torch.autocast(device, enabled=how == "autocast"):
        got = compiled(model, options={"precision": "fp16"} if how == "option" else None)(x)
        assert_close(got, model(x), rtol=2e-2, atol=2e-2)
    assert len(builds) == 1


@torch.library.custom_op("example::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)

LEFT = {
    "cannot export": lambda x: twice(x) + 1,
    "writes to an input": lambda x: x.add_(1) * 2,
    "random numbers": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_cannot_be_an_engine_runs_in_pytorch_with_one_notice(reason, device, capfd):
    def outcome(function):
        torch.manual_seed(0)
        x = torch.ones(4, device=device)
        return function(x), function(x), x

    with pytest.warns(UserWarning, match=f"Propfan leaves .*{reason}") as caught:
        assert_close(outcome(compiled(LEFT[reason])), outcome(LEFT[reason]))
    assert sum("Propfan" in str(warning.message) for warning in caught) == 1
    assert capfd.readouterr() == ("", "")


def test_training_stays_in_pytorch(device):
    model, x = small(device), images(device)
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        got, expected = (torch.autograd.grad(each(x).sum(), model[0].weight) for each in (compiled(model), model))
    assert_close(got, expected)
    model[3].p = 0
    twin = copy.deepcopy(model.train())
    with pytest.warns(UserWarning, match="Propfan leaves"):
        assert_close(compiled(model)(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_function_that_turns_gradients_off(device, builds):
    def for_good(x):
        torch.set_grad_enabled(False)
        return x + 1

    model, x = small(device), images(device)
    with torch.enable_grad():
        assert_close(compiled(torch.no_grad()(lambda x: model(x)))(x), model(x))
        assert torch.is_grad_enabled() and len(builds) == 1
        with pytest.warns(UserWarning, match="gradients on or off"):
            compiled(for_good)(x)
        assert not torch.is_grad_enabled()


def test_a_bad_option_is_an_error(device):
    for options, mentions in [({"dims": {}}, "dims"), ({"precision": "int8"}, "samples"), ({"precision": "x"}, "'x'")]:
        with pytest.raises(Exception, match=mentions):
            compiled(small(device), options=options)(images(device))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_work_is_ordered_on_the_current_stream(is_frozen, device):
    model, x = small(device), images(device)
    fast, expected = compiled(model, options={"frozen_weights": is_frozen}), model(x + 1)
    if device == "cuda":
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        for _ in range(4):  # until nothing is left to build or allocate
            fast(x + 2)
        if device == "cuda":
            torch.cuda._sleep(1_000_000_000)
        got = fast(x + 1)
        assert device == "cpu" or not is_frozen or not torch.cuda.current_stream().query()
        assert_close(got, expected)


def test_a_write_that_is_still_queued_is_noticed(device):
    model, x = small(device), images(device)
    fast = compiled(model)
    for _ in range(3):
        fast(x)
    if device == "cuda":
        torch.cuda._sleep(200_000_000)
    model[4].bias.add_(1)
    assert_close(fast(x), model(x))


def test_a_call_keeps_no_gpu_tensor_alive(device):
    """So the next call gets the same addresses, and the engine's CUDA graph needs no patch."""
    fast = compiled(small(device))
    for _ in range(3):
        fast(images(device))
    result = fast(x := images(device))
    memories = [torch.multiprocessing.reductions.StorageWeakRef(each.untyped_storage()) for each in (x, result)]
    del x, result
    assert device == "cpu" or all(memory.expired() for memory in memories)


def test_a_new_thread_can_call(device):
    model, x = small(device), images(device)
    fast, expected = compiled(model), model(x)

    def call():
        with torch.no_grad():
            return fast(x)

    call()
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(call).result(), expected)


def test_a_call_can_be_captured(device):
    model, x = small(device), images(device)
    fast = compiled(model)
    for _ in range(3):
        assert_close(fast(x), model(x))
    if device == "cpu":
        return
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(x)
    for _ in range(2):
        x.add_(1)
        graph.replay()
        assert_close(result, model(x))
        assert_close(fast(x), model(x))


def test_a_module_becomes_an_engine_that_can_be_saved(device, tmp_path):
    model, x = small(device), images(device, 5)
    names = {"input_names": ["image"], "output_names": ["map"], "dynamic_shapes": [{0: "batch"}]}
    engine = propfan.pytorch.build(model, (images(device),), device=device, dims={"batch": (1, 2, 8)}, **names)
    engine.save(tmp_path / "engine")
    assert engine.inputs[0].range[2] == (8, 3, 9, 9)
    assert_close(torch.from_dlpack(propfan.load(tmp_path / "engine", device=device).run({"image": x})["map"]), model(x))
    with pytest.raises(propfan.Error, match="args: expected a tuple"):
        propfan.pytorch.build(model, x)
    with pytest.raises(propfan.Error, match="samples"):
        propfan.pytorch.build(model, (x,), precision="int8")


def resnet(batch):
    import torchvision

    return torchvision.models.resnet50(), (torch.randn(batch, 3, 224, 224),)


def bert(batch):
    import transformers

    mask = torch.ones(batch, 128, dtype=torch.int64)
    mask[0, 100:] = 0
    return transformers.BertModel(transformers.BertConfig()), (torch.randint(30000, (batch, 128)), mask)


def unet(batch):
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(128, 256),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=256,
    )
    return model, (torch.randn(batch, 4, 32, 32), torch.tensor(500), torch.randn(batch, 77, 256))


@pytest.mark.parametrize("make", [resnet, bert, unet])
def test_real_models_match_eager(make, device, builds):
    model, inputs = make(2)
    model, inputs = model.eval().to(device), [value.to(device) for value in inputs]
    leaves = torch.utils._pytree.tree_leaves
    for got, expected in zip(leaves(compiled(model)(*inputs)), leaves(model(*inputs)), strict=True):
        assert got.device == expected.device and (got - expected).norm() < 1e-4 * expected.norm()
    for _ in range(2):
        compiled(model)(*inputs)
    assert len(builds) == 1
