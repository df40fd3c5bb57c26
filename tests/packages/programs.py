"""Programs that use ONNX Runtime through other people's libraries. Nothing here knows of Propfan.

`python programs.py NAME FOLDER RESULT` runs one, keeps what it has to prepare in FOLDER, and writes an .npz with its
results, the times of its calls, and where its sessions' nodes run.
"""

import gc
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs home."
TEXTS = [SENTENCE, "An engine is built once.", "Tensors stay where they are. " * 6, "Hello."] * 4


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (900, 400), "white")
    ImageDraw.Draw(page).multiline_text(
        (20, 20), "\n".join(TEXTS[:2] * 3), "black", ImageFont.load_default(26), spacing=30
    )
    read = RapidOCR(params={"Global.log_level": "error"})

    def call():
        result = read(np.array(page))
        return {"texts": result.txts, "scores": result.scores, "boxes": result.boxes}

    return call


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, cache_dir=str(folder))
    return lambda: {"vectors": list(model.embed(TEXTS))}


def from_optimum(model_class, name, folder):
    from transformers import AutoTokenizer

    if not (folder / "config.json").exists():
        model_class.from_pretrained(name, export=True).save_pretrained(folder)
    return model_class.from_pretrained(folder), AutoTokenizer.from_pretrained(name)


def optimum_encoder(folder):
    from optimum.onnxruntime import ORTModelForSequenceClassification as Model

    model, tokenizer = from_optimum(Model, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", folder)
    return lambda: {"logits": model(**tokenizer(TEXTS[:4], padding=True, return_tensors="pt")).logits}


def optimum_t5(folder):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM as Model

    model, tokenizer = from_optimum(Model, "google-t5/t5-small", folder)
    inputs = tokenizer(f"translate English to German: {SENTENCE}", return_tensors="pt")
    return lambda: {"tokens": model.generate(**inputs, max_new_tokens=30)}


def kokoro(folder, change=None):
    from kokoro_onnx import Kokoro

    # A made-up voice, so that the model is the only download.
    np.savez(folder / "voices.npz", plain=np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32))
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    if change:
        change(graph := onnx.load(path))
        onnx.save(graph, path := str(folder / "model.onnx"))
    model = Kokoro(path, str(folder / "voices.npz"))
    return lambda: {"audio": model.create(SENTENCE, "plain", trim=False)[0]}


def steady_kokoro(folder):
    """Without the two steps that magnify rounding: the sine of a huge angle, and the phase of empty frequency bins."""

    def change(model):
        nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
        nodes["Concat_3"].input[1] = nodes["Div"].input[0]  # the imaginary part, for the phase
        sine = nodes["m_source/l_sin_gen/Sin"]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-3), "slowdown"))
        slow = onnx.helper.make_node("Mul", [sine.input[0], "slowdown"], ["slow_angle"])
        sine.input[0] = "slow_angle"
        model.graph.node.insert(list(model.graph.node).index(sine), slow)

    return kokoro(folder, change)


def speaker():
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SENTENCE, without_noise)])


def piper(folder):
    speak = speaker()
    return lambda: {"audio": speak()}


def silero(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    if not (folder / "speech.npy").exists():
        speech = speaker()()
        at_16_khz = np.interp(np.arange(0, len(speech), 22050 / 16000), np.arange(len(speech)), speech)
        np.save(folder / "speech.npy", np.tile(np.pad(at_16_khz, 16000), 2).astype(np.float32))
    audio, model = torch.from_numpy(np.load(folder / "speech.npy")), load_silero_vad(onnx=True)
    return lambda: {
        "spans": [(span["start"], span["end"]) for span in get_speech_timestamps(audio, model)],
        "chances": model.audio_forward(audio, 16000),
    }


def magika(folder):
    from magika import Magika

    model = Magika()
    files = [b"import os\n\ndef main():\n    print(os.getcwd())\n" * 9, b'{"a": [1, 2, {"b": null}], "c": "text"}']
    files += [SENTENCE.encode() * 9, b'#include <stdio.h>\nint main(void) { return puts("hello"); }\n']

    def call():
        results = [model.identify_bytes(content) for content in files]
        return {"labels": [str(result.output.label) for result in results], "scores": [each.score for each in results]}

    return call


PROGRAMS = {
    program.__name__: program
    for program in (
        rapidocr,
        fastembed,
        optimum_encoder,
        optimum_t5,
        kokoro,
        steady_kokoro,
        piper,
        silero,
        magika,
    )
}


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def count_nodes_left(session):
    """Those that ONNX Runtime's own kernels run. It takes a new session to record them."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    again = onnxruntime.InferenceSession(session._model_path, options, ["CPUExecutionProvider"])
    parts = again.get_provider_graph_assignment_info()
    return sum(len(part.get_nodes()) for part in parts if part.ep_name == "CPUExecutionProvider")


def main(name, folder, result):
    (folder := Path(folder, name)).mkdir(parents=True, exist_ok=True)
    call = PROGRAMS[name](folder)
    first = seconds_of(call)
    results = {key: np.asarray(value) for key, value in call().items()}
    seconds = min(seconds_of(call) for _ in range(5))
    gc.collect()
    sessions = [each for each in gc.get_objects() if issubclass(type(each), onnxruntime.InferenceSession)]
    results["providers"] = [session.get_providers()[0] for session in sessions]
    np.savez(result, **results, first=first, seconds=seconds, nodes_left=sum(map(count_nodes_left, sessions)))


if __name__ == "__main__":
    main(*sys.argv[1:])
