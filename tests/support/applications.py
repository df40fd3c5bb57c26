"""Exports real detectors and decoders. Weights are pretrained where the hub can be reached, else random."""

import functools
import warnings

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from bench.yolo import Yolo
from support.paths import BUILD

FOLDER = BUILD / "applications"


@functools.cache
def hub_is_reachable():
    try:
        huggingface_hub.hf_hub_download("openai/whisper-tiny", "config.json", etag_timeout=5)
    except Exception:
        return False
    return True


def load(model_class, name, **config):
    torch.manual_seed(0)
    return model_class.from_pretrained(name) if hub_is_reachable() else model_class(model_class.config_class(**config))


class Function(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def export(name, make_model, function, inputs, outputs):
    """`inputs` maps a name to an example and the names of its dynamic axes. The file is kept for later runs."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                Function(make_model(), function).eval(),
                tuple(example for example, _ in inputs.values()),
                partial,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={key: axes for key, (_, axes) in inputs.items()},
                dynamo=False,
            )
        partial.replace(path)
    return path


def detr():
    def detect(model, image):
        result = model(image)
        return result.logits, result.pred_boxes

    return export(
        "detr",
        lambda: load(transformers.DetrForObjectDetection, "facebook/detr-resnet-50"),
        detect,
        {"image": (torch.randn(2, 3, 96, 128), {0: "batch", 2: "height", 3: "width"})},
        ["logits", "boxes"],
    )


def yolo():
    image = (torch.randn(1, 3, 96, 128), {2: "height", 3: "width"})
    return export("yolo", Yolo, lambda model, x: model(x), {"image": image}, ["boxes", "scores", "classes"])


def _decoder(name, make_model, step, layers, heads, others):
    """Inputs: tokens, past_0 and on (a key and a value per layer), `others`. Outputs: logits, present_0 and on."""

    def decode(model, tokens, *rest):
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(*rest[2 * layer : 2 * layer + 2], layer)
        logits = step(model, tokens, cache, *rest[2 * layers :])
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    numbers = range(2 * layers)
    inputs = {"tokens": (torch.ones(2, 3, dtype=torch.int64), {0: "batch", 1: "new"})}
    inputs |= {f"past_{number}": (torch.randn(2, heads, 5, 64), {0: "batch", 2: "past"}) for number in numbers}
    return export(name, make_model, decode, inputs | others, ["logits", *(f"present_{number}" for number in numbers)])


def gpt2_decoder():
    def step(model, tokens, cache):
        return model(tokens, past_key_values=cache).logits

    return _decoder("gpt2", lambda: load(transformers.GPT2LMHeadModel, "openai-community/gpt2"), step, 12, 12, {})


def _whisper():
    return load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")


def whisper_encoder():
    features = {"features": (torch.randn(2, 80, 3000), {0: "batch"})}
    return export("whisper_encoder", _whisper, lambda model, x: model.model.encoder(x)[0], features, ["audio"])


def whisper_decoder():
    def step(model, tokens, cache, audio):
        caches = EncoderDecoderCache(cache, DynamicCache())
        return model.proj_out(model.model.decoder(tokens, encoder_hidden_states=audio, past_key_values=caches)[0])

    return _decoder("whisper_decoder", _whisper, step, 4, 6, {"audio": (torch.randn(2, 1500, 384), {0: "batch"})})
