"""Detectors, step-by-step decoders and speech models, at several shapes each, against ONNX Runtime or PyTorch."""

import os
import runpy

import numpy as np
import onnxruntime
import pytest

import propfan
from support import ROOT, random_array, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", ["cpu", "cuda"])]


@pytest.fixture
def models():
    for package in ("torch", "torchvision", "timm", "transformers"):
        pytest.importorskip(package)
    from support import applications

    return applications


def checked(path, device, bound=1e-4):
    """A function that runs the model, compares every output with ONNX Runtime's, and returns Propfan's."""
    engine = propfan.build(path, device=device)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs):
        outputs = engine.run(inputs)
        for (name, actual), expected in zip(outputs.items(), session.run(None, inputs), strict=True):
            assert actual.dtype == expected.dtype, name
            assert relative_error(actual, expected) < bound, name
        return outputs

    return run


def test_detr(models, device):
    run = checked(models.detr(), device)
    for batch, height, width in [(1, 160, 224), (2, 97, 75)]:
        assert run({"image": random_array(batch, 3, height, width)})["boxes"].shape == (batch, 100, 4)


def test_a_detector_with_nms(models, device):
    run = checked(models.yolo(), device)
    counts = [len(run({"image": random_array(1, 3, *size)})["boxes"]) for size in [(160, 160), (64, 96)]]
    assert counts[0] > counts[1] > 0
    assert run({"image": np.zeros((1, 3, 32, 32), np.float32)})["boxes"].shape == (0, 4)


def decode(run, prompts, layers, heads, others):
    """Takes the prompts in one step from an empty cache, then three tokens one by one."""
    tokens = np.array(prompts)
    past = [np.zeros((len(prompts), heads, 0, 64), np.float32)] * 2 * layers
    for _ in range(4):
        logits, *past = run({"tokens": tokens} | {f"past_{i}": x for i, x in enumerate(past)} | others).values()
        tokens = logits[:, -1:].argmax(-1)
    assert past[0].shape[2] == len(prompts[0]) + 3


def test_gpt2_with_a_cache(models, device):
    run = checked(models.gpt2_decoder(), device)
    for prompts in ([[464, 3139, 286, 4881, 318]], [[40, 588], [464, 3290]]):
        decode(run, prompts, 12, 12, {})


def test_whisper_with_a_cache(models, device):
    encode, run = checked(models.whisper_encoder(), device), checked(models.whisper_decoder(), device)
    for batch in (1, 2):
        audio = encode({"features": random_array(batch, 80, 3000) / 2})
        decode(run, [[50258, 50259, 50359, 50363]] * batch, 4, 6, audio)


def test_a_piper_voice(models, device):
    path = os.environ.get("PROPFAN_PIPER_VOICE")
    if not path and not models.hub_is_reachable():
        pytest.skip("the Hugging Face hub is out of reach; set PROPFAN_PIPER_VOICE to a voice's ONNX file")
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    run = checked(path or models.huggingface_hub.hf_hub_download("rhasspy/piper-voices", voice), device, bound=1e-3)
    for phonemes in ([20, 59, 24, 120, 27, 100], [41, 59, 3, 23, 35, 120, 74, 23, 3, 19, 120, 51, 23, 31]):
        ids = np.array([[1, 0, *(each for phoneme in phonemes for each in (phoneme, 0)), 2]])
        # The scales are the noise, the length and the noise of the durations.
        sound = run({"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])})["output"]
        assert np.abs(sound).max() > 0.01


def test_the_tacotron2_example(device, tmp_path, monkeypatch):
    torch, torchaudio = map(pytest.importorskip, ("torch", "torchaudio"))
    example = runpy.run_path(ROOT / "examples/tacotron2.py")
    torch.manual_seed(0)
    frames = 12
    model = torchaudio.models.Tacotron2(n_symbol=38, decoder_max_step=frames, gate_threshold=1)
    example["export"](model.eval().requires_grad_(False), tmp_path)
    synthesise = example["Synthesiser"](tmp_path, device)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_, **__: x)
    for texts in (["hello, world."], ["a longer sentence comes first", "then this"]):
        ids = [torch.tensor(list(map(example["SYMBOLS"].index, text))) for text in texts]
        with pytest.warns(UserWarning, match="max decoder steps"):
            expected = model.infer(torch.nn.utils.rnn.pad_sequence(ids, True), torch.tensor(list(map(len, ids))))[0]
        assert relative_error(synthesise(texts, device, frames, threshold=1), expected.numpy()) < 1e-4
