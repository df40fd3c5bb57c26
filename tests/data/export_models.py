"""Makes the ONNX and .npz files beside it, so that tests see real exporter output without PyTorch.

Run from the repository's root, with PyTorch, timm and transformers installed:

    python -m tests.data.export_models
"""

from pathlib import Path

import onnx

from bench.export import fill
from bench.inputs import size_for
from bench.workspace import EXPORTERS, Workspace


def drop_stack_traces(path):
    """The exporter's notes on each node are a third of the file, and name local paths."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    onnx.save(model, path)


def main():
    workspace = Workspace(Path(__file__).parent)
    for name in ("tiny_bert", "tiny_resnet"):
        fill(workspace, name, EXPORTERS, [size_for(name, 1, 32), size_for(name, 3, 17)])
        for exporter in EXPORTERS:
            drop_stack_traces(workspace.onnx(name, exporter))


if __name__ == "__main__":
    main()
