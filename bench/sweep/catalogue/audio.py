"""Speech recognisers, audio classifiers, codecs, vocoders and forecasters of time series, from transformers."""

from __future__ import annotations

from typing import Any

from bench.sweep.entries import Cost, Entry, Input, signal, tokens

SAMPLES = {"samples": (64000, 41234)}  # four seconds at 16 kHz
FRAMES = {"frames": (400, 257)}


def _entry(name: str, maker: str, *inputs: Input, **rest: Any) -> Entry:
    return Entry(name, "transformers", maker, inputs, **{"layers": 1, **rest})


def _waveform(name: str, maker: str, **rest: Any) -> Entry:
    return _entry(name, maker, signal("input_values", "samples"), axes=SAMPLES, cost=Cost.MEDIUM, **rest)


RECOGNISERS = (
    _waveform("wav2vec2", "Wav2Vec2ForCTC"),
    _waveform("wavlm", "WavLMModel"),
    _waveform("sew", "SEWModel"),
    _entry("wav2vec2_bert", "Wav2Vec2BertModel", signal("input_features", "frames", 160), axes={"frames": (200, 131)}),
    _entry(
        "whisper",
        "WhisperForConditionalGeneration",
        signal("input_features", 80, 3000),
        tokens("decoder_input_ids", "target"),
        axes={"target": (32, 7)},
        dynamo=True,
        tuned=True,
    ),
    _entry(
        "moonshine",
        "MoonshineForConditionalGeneration",
        signal("input_values", "samples"),
        tokens("decoder_input_ids", "target"),
        axes=SAMPLES | {"target": (32, 7)},
        dynamo=True,
    ),
    _entry(
        "speech_to_text",
        "Speech2TextForConditionalGeneration",
        signal("input_features", "frames", 80),
        tokens("decoder_input_ids", "target"),
        axes=FRAMES | {"target": (32, 7)},
    ),
    _entry("parakeet", "ParakeetEncoder", signal("input_features", "frames", 80), axes=FRAMES),
)

CLASSIFIERS = (
    _entry("ast", "ASTModel", signal("input_values", 1024, 128), cost=Cost.MEDIUM, dynamo=True),
    _entry("clap", "ClapAudioModel", signal("input_features", 1, 1001, 64)),
)

CODECS = (
    _entry("encodec", "EncodecModel", signal("hidden_states", 1, 48000), part="encoder"),
    _entry("dac", "DacModel", signal("hidden_state", 1, 16000), part="encoder", cost=Cost.MEDIUM, dynamo=True),
    _entry(
        "hifigan",
        "SpeechT5HifiGan",
        signal("spectrogram", "frames", 80),
        axes={"frames": (100, 63)},
        cost=Cost.MEDIUM,
    ),
)

FORECASTERS = (
    _entry(
        "patchtst",
        "PatchTSTForPrediction",
        signal("past_values", 512, 7),
        config={"num_input_channels": 7, "context_length": 512, "patch_length": 12, "patch_stride": 12},
        outputs=("prediction_outputs",),
        dynamo=True,
    ),
    _entry(
        "patchtsmixer",
        "PatchTSMixerForPrediction",
        signal("past_values", 512, 7),
        config={"num_input_channels": 7, "context_length": 512, "patch_length": 16, "patch_stride": 16, "d_model": 48},
        outputs=("prediction_outputs", "last_hidden_state"),
        dynamo=True,
    ),
)

ENTRIES = (*RECOGNISERS, *CLASSIFIERS, *CODECS, *FORECASTERS)
