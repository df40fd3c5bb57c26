"""Has Paddle save a small classifier in FOLDER/inference, with its own results on some inputs.

With FLAGS_enable_pir_api=0 the format is .pdmodel instead of .json, and there is an INT8 model too.
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.quantization import PTQ, QuantConfig
from paddle.quantization.observers import AbsmaxObserver


def save(network, stem):
    network.eval()
    np.savez(stem, image=IMAGE, logits=network(paddle.to_tensor(IMAGE)).numpy())
    paddle.jit.save(network, str(stem), [paddle.static.InputSpec([None, 8, 16, 16], "float32", "image")])


IMAGE = np.random.default_rng(0).normal(size=(3, 8, 16, 16)).astype(np.float32)
folder = Path(sys.argv[1], "inference")
folder.mkdir(parents=True, exist_ok=True)
paddle.seed(0)
features = [nn.Conv2D(8, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 16, 3), nn.ReLU()]
network = nn.Sequential(*features, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10))
save(network, folder / "model")

if os.environ.get("FLAGS_enable_pir_api") == "0":  # noqa: SIM112
    quantiser = PTQ(QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver()))
    observed = quantiser.quantize(network)
    observed(paddle.to_tensor(IMAGE))
    save(quantiser.convert(observed), folder / "int8")
