"""Makes an entry's PyTorch model, with fewer repeated layers, as a function from tensors to tensors."""

from __future__ import annotations

import copy
import pkgutil
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from bench.sweep import weights
from bench.sweep.entries import FIRST_TOKEN, VOCABULARY, Cost, Entry

FACTORIES = {"timm": "timm:create_model", "torchvision": "torchvision.models:get_model"}
LAYER_COUNTS = re.compile(r"(\w+_)?num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers")
# They hold no result, or repeat one.
IGNORED_OUTPUTS = ("loss", "past_key_values", "hidden_states", "attentions", "cache")


def _cut_blocks(module: nn.Module, keep: int, name: str = "") -> None:
    """Drops from each chain of blocks those that look like `keep` earlier ones and do not shrink the image."""
    if isinstance(module, nn.Sequential) or (isinstance(module, nn.ModuleList) and name.startswith("blocks")):
        seen: Counter[str] = Counter()
        for key, block in list(module.named_children()):
            looks = re.sub(r"\(\w*(drop_?path|stochastic_depth)\w*\): .*", "", repr(block))  # its rate grows with depth
            seen[looks] += 1
            if seen[looks] > keep and any(block.children()) and not re.search(r"stride=\(?(1, )?2", looks):
                delattr(module, key)
        if isinstance(module, nn.ModuleList):
            module._modules = {str(index): block for index, block in enumerate(module.children())}
    for key, child in module.named_children():
        _cut_blocks(child, keep, key)


def _cut_config(config: Any, keep: int, given: Mapping[str, Any]) -> None:
    """Cuts the layers and the vocabulary in a configuration of transformers, except for what the entry has given."""
    for name, value in list(vars(config).items()):
        if hasattr(value, "to_diff_dict"):
            _cut_config(value, keep, given.get(name, {}))
        elif name in given or value is None:
            continue
        elif LAYER_COUNTS.fullmatch(name) and isinstance(value, int):
            setattr(config, name, min(value, keep))
        elif name == "depths":
            setattr(config, name, [min(depth, keep) for depth in value])
        elif name in ("layer_types", "mlp_layer_types") and not hasattr(config, "depths"):
            setattr(config, name, value[:keep])
        elif name.endswith("vocab_size"):
            setattr(config, name, min(value, VOCABULARY))
        elif name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            setattr(config, name, value % FIRST_TOKEN)
        elif name == "use_cache":
            config.use_cache = False


def _construct(entry: Entry, make: Any) -> nn.Module:
    config = copy.deepcopy(dict(entry.config))
    if entry.library == "diffusers":
        return make(**config)
    if entry.library == "transformers":
        settings = make.config_class(**config)
        _cut_config(settings, entry.layers, entry.config)
        return make(settings)
    model = make(entry.maker, **config)
    _cut_blocks(model, entry.layers)
    return model


def _tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Keeps to what `torch.compile` can trace."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.ndim > 0:
            yield name or "output", value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not any(word in str(key) for word in IGNORED_OUTPUTS):
                yield from _tensors(f"{name}.{key}" if name else str(key), item)


class Network(nn.Module):  # type: ignore[misc]
    """Takes the entry's inputs in order, and returns its outputs in the order of `named_outputs`."""

    def __init__(self, entry: Entry, model: nn.Module) -> None:
        super().__init__()
        part = getattr(model, entry.part, None)
        self.entry = entry
        self.model = part if isinstance(part, nn.Module) else model
        self.method = "" if isinstance(part, nn.Module) else entry.part

    def _call(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        entry, model = self.entry, self.model
        if entry.library == "timm":
            # Pooling would hide a fault at a few positions, so the last feature map is compared too.
            features = model.forward_features(*tensors)
            return {"features": features, "logits": model.forward_head(features)}
        if self.method == "dense_heads":
            # A torchvision detector, up to where it ranks boxes.
            features = list(model.backbone(*tensors).values())
            return model.rpn.head(features) if hasattr(model, "rpn") else model.head(features)
        function = getattr(model, self.method) if self.method else model
        if entry.library == "torchvision":
            return function(*tensors, **entry.arguments)
        named = {port.name: tensor for port, tensor in zip(entry.inputs, tensors, strict=True)}
        return function(**named, **entry.arguments)

    def named_outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = dict(_tensors("", self._call(tensors)))
        # The prefix keeps them apart from inputs and from the exporters' numbered values.
        return {f"out.{name}": outputs[name] for name in self.entry.outputs or outputs}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())


def create(entry: Entry) -> Network:
    """The model in FP32 on the CPU. Its weights are the same in every process."""
    make = pkgutil.resolve_name(FACTORIES.get(entry.library, f"{entry.library}:{entry.maker}"))
    torch.manual_seed(0)  # after the import, which may draw numbers
    with weights.large_weights_unset():
        model = _construct(entry, make)
    network = Network(entry, model)
    network.eval().requires_grad_(False)
    weights.randomise(network)
    if entry.cost != Cost.HEAVY:
        # The statistics of one sample fit the next badly where few positions are left.
        batch = 4 if entry.cost == Cost.LIGHT and any(map(weights.is_batch_norm, model.modules())) else 1
        inputs = entry.make_inputs(entry.shapes()[0] | {"batch": batch})
        weights.settle(network, [torch.from_numpy(values) for values in inputs.values()])
    return network
