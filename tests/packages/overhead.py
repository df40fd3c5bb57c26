"""Times the execution provider and `torch.compile` beside the engine's own `enqueue`, and prints the ratios.

    ./dev exec python tests/packages/overhead.py DEVICE BATCH [resnet] [bert] [unet]

The Python needs PyTorch. On a GPU the models are in float16.
"""

import statistics
import sys
import tempfile
import time

import onnxruntime
import torch
import torch_cases

import propfan


def milliseconds(call, finish):
    """The median over rounds of calls that take about 0.1 seconds."""

    def seconds_of(count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        finish()
        return (time.perf_counter() - start) / count

    seconds_of(6)
    count = max(1, int(0.1 / seconds_of(2)))
    return 1000 * statistics.median(seconds_of(count) for _ in range(9))


def bound_session(path, inputs, outputs, device):
    propfan.provider.register()
    name = propfan.provider.CPU_NAME if device == "cpu" else propfan.provider.NAME
    session = onnxruntime.InferenceSession(path, providers=[name], enable_fallback=False)
    binding = session.io_binding()
    for bind, tensors in [(binding.bind_input, inputs), (binding.bind_output, outputs)]:
        for key, tensor in tensors.items():
            bind(key, device, 0, tensor.cpu().numpy().dtype, tensor.shape, tensor.data_ptr())
    return lambda: session.run_with_iobinding(binding)


def compare(name, device, batch):
    dtype = torch.float16 if device == "cuda" else torch.float32
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    model, examples = getattr(torch_cases, name)(batch)
    model = model.eval().to(device, dtype)
    examples = tuple(each.to(device, dtype if each.is_floating_point() else None) for each in examples)

    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, examples, path := f"{folder}/model.onnx", dynamo=True, verbose=False)
        engine = propfan.build(path, device=device)
        inputs = {port.name: each for port, each in zip(engine.inputs, examples, strict=True)}
        outputs = {port.name: torch.zeros(port.shape, dtype=dtype, device=device) for port in engine.outputs}
        bound = {key: torch.zeros_like(each) for key, each in outputs.items()}
        through_provider = bound_session(path, inputs, bound, device)
    context, compiled = engine.make_context(), torch.compile(model, backend="propfan", fullgraph=True)

    def enqueue():
        context.enqueue(inputs, outputs)

    kept = [None]

    def keep_result():
        """As in `y = model(x)`: the last result lives through the next call, whose own then has another address."""
        kept[0] = compiled(*examples)

    # A session's run waits for its results, and a compiled module's call does not.
    for label, call, own in [
        ("provider with io_binding", through_provider, lambda: (enqueue(), context.wait())),
        ("torch.compile", lambda: compiled(*examples), enqueue),
        ("torch.compile, keeping the result", keep_result, enqueue),
    ]:
        ours, engines = milliseconds(call, finish), milliseconds(own, finish)
        print(f"{name}, batch {batch}, {label}: {ours:.3f} ms, the engine {engines:.3f} ms, ratio {ours / engines:.3f}")
    firsts = (torch.utils._pytree.tree_leaves(each)[0].float() for each in (outputs, bound, compiled(*examples)))
    expected, *others = firsts
    print(
        "relative L2 from the engine:",
        *(f"{(each - expected).norm() / expected.norm():.1e}" for each in others),
        flush=True,
    )


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[3:] or ["resnet", "bert", "unet"]:
            compare(name, sys.argv[1], int(sys.argv[2]))
