"""Decoders as Optimum exports them, against ONNX Runtime. tests/integrations/test_decoders.py runs these."""

import io
import runpy
import wave

import numpy as np
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export, onnx_export_from_model
from piper import PiperVoice, SynthesisConfig

import propfan
from support import BUILD, ROOT, relative_error

FOLDER = BUILD / "decoders"
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 200}
WINDOWED = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 12}
ARCHITECTURES = {
    "bloom": {},
    "gemma2": WINDOWED,
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 12, "num_layers": 2},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "llama": {"num_key_value_heads": 2},
    "mistral": WINDOWED,
    "mpt": {},
    "opt": {"word_embed_proj_dim": 64},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
}


def pretrained(name, task):
    folder = FOLDER / name.split("/")[1]
    if not folder.exists():
        main_export(name, partial := folder.with_suffix(".partial"), task=f"{task}-with-past", do_validation=False)
        partial.rename(folder)
    return folder


def smollm():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation")


def whisper():
    return pretrained("openai/whisper-tiny", "automatic-speech-recognition")


def compare(path, device, tokens, count, mask=None, others=None, bound=1e-4, **options):
    """Decodes greedily on both sides. Each step must be in place, and in float32 give the same token."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    context = propfan.build(path, device=device, **options).make_context()
    ports = {port.name: port for port in session.get_inputs()}
    caches = {
        name: np.zeros([len(tokens), *(size if isinstance(size, int) else 0 for size in ports[name].shape[1:])], "f")
        for name in context.carry_cache()
    }
    mask = np.ones_like(tokens) if mask is None else mask
    for step in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions} | (others or {})
        inputs = {name: value for name, value in inputs.items() if name in ports}
        if step == 1:
            assert any(time.layer.kind == "CachedAttention" for time in context.profile(inputs, runs=1))
        branch = {"use_cache_branch": np.array([step > 0])} if "use_cache_branch" in ports else {}
        logits, *presents = session.run(None, inputs | caches | branch)
        caches |= {name: value for name, value in zip(list(caches), presents, strict=True) if value.size}
        ours = context.run(inputs)["logits"]
        assert relative_error(ours[:, -1], logits[:, -1]) < bound
        tokens = logits[:, -1:].argmax(-1)
        assert "precision" in options or np.array_equal(ours[:, -1:].argmax(-1), tokens)
        mask = np.hstack([mask, np.ones_like(tokens)])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_with_left_padding(device, name, tmp_path):
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL, **ARCHITECTURES[name])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    onnx_export_from_model(model, tmp_path, task="text-generation-with-past", do_validation=False)
    tokens = np.random.default_rng(0).integers(0, 200, (8, 9))
    mask = (np.arange(9) >= np.arange(8)[:, None]).astype(np.int64)
    compare(tmp_path / "model.onnx", device, tokens, 8, mask)
    compare(tmp_path / "model.onnx", device, tokens[:1], 8, bound=1e-2, precision="fp16")


def test_smollm(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm(), padding_side="left")
    prompts = tokenizer(["Once upon a time, in a small town,", "Gravity is"], padding=True, return_tensors="np")
    compare(smollm() / "model.onnx", device, prompts.input_ids, 30, prompts.attention_mask)


def test_t5(device):
    folder = pretrained("google-t5/t5-small", "text2text-generation")
    texts = [
        f"translate English to German: {text}" for text in ("The house is wonderful, and so is its garden.", "Hi.")
    ]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="np"))
    states = propfan.build(folder / "encoder_model.onnx", device=device).run(inputs)["last_hidden_state"]
    others = {"encoder_hidden_states": states, "encoder_attention_mask": inputs["attention_mask"]}
    compare(folder / "decoder_model_merged.onnx", device, np.zeros((2, 1), np.int64), 24, others=others)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    path = str(tmp_path_factory.mktemp("speech") / "speech.wav")
    with wave.open(path, "wb") as file:
        voice.synthesize_wav("The weather is nice today.", file, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return path


def test_whisper(device, speech):
    example = runpy.run_path(ROOT / "examples/transcribe.py")
    processor = transformers.WhisperProcessor.from_pretrained(whisper())
    features = processor(example["read_sound"](speech), sampling_rate=16000, return_tensors="np").input_features
    (states,) = (
        propfan.build(whisper() / "encoder_model.onnx", device=device).run({"input_features": features}).values()
    )
    tokens = np.array([processor.tokenizer.convert_tokens_to_ids(example["PROMPT"])])
    compare(whisper() / "decoder_model_merged.onnx", device, tokens, 7, others={"encoder_hidden_states": states})


def test_the_transcription_example(speech):
    assert (
        runpy.run_path(ROOT / "examples/transcribe.py")["transcribe"](whisper(), speech) == "The weather is nice today."
    )


def test_the_chat_example(monkeypatch, capsys):
    folder = smollm()
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of France?\nAnd what is the capital of Italy?\n"))
    runpy.run_path(ROOT / "examples/chat.py")["main"](folder)
    first, second = capsys.readouterr().out.split("Paris", 1)
    assert "France" in first and "Rome" in second
