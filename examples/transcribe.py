"""Transcribes up to 30 seconds of English speech with a Whisper that Optimum has exported.

optimum-cli export onnx --model openai/whisper-tiny whisper
python transcribe.py whisper speech.wav
"""

import sys
import wave

import numpy as np
from numpy.typing import NDArray
from transformers import WhisperProcessor

import propfan

RATE = 16000
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 448


def read_sound(path: str) -> NDArray[np.float64]:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} must have 16 bits to a sample")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
        times = np.arange(0, len(frames), file.getframerate() / RATE)
    return np.asarray(np.interp(times, np.arange(len(frames)), frames.mean(1) / 32768))


def transcribe(folder: str, path: str) -> str:
    processor = WhisperProcessor.from_pretrained(folder)
    features = processor(read_sound(path), sampling_rate=RATE, return_tensors="np").input_features
    encoded = propfan.build(f"{folder}/encoder_model.onnx").run({"input_features": features})["last_hidden_state"]
    context = propfan.build(f"{folder}/decoder_model_merged.onnx").make_context()
    context.bind("encoder_hidden_states", encoded)
    context.carry_cache()
    new = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    tokens = list(new)
    while len(tokens) < MOST_TOKENS and tokens[-1] != processor.tokenizer.eos_token_id:
        new = [int(context.run({"input_ids": [new]})["logits"][0, -1].argmax())]
        tokens += new
    return str(processor.decode(tokens, skip_special_tokens=True)).strip()


if __name__ == "__main__":
    print(transcribe(*sys.argv[1:]))
