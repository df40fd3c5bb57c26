"""A small detector with the parts of a YOLO: split blocks, a pooling pyramid, upsampling, boxes as distributions, a
filter and NMS."""

from __future__ import annotations

import torch
import torchvision
from torch import Tensor, nn

BINS, CLASSES = 8, 5
LEAST_SCORE = 0.6


def _block(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.SiLU())


def _decode(features: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    height, width = features.shape[2:]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centres = torch.stack([columns, rows], -1).reshape(1, -1, 2) + 0.5
    sides, logits = features.flatten(2).transpose(1, 2).split([4 * BINS, CLASSES], 2)
    distances = sides.reshape(features.shape[0], -1, 4, BINS).softmax(-1) @ torch.arange(BINS, dtype=torch.float32)
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2) * stride, logits, centres * stride


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(_block(3, 16, stride=2), _block(16, 32, stride=2), _block(32, 64, stride=2))
        self.inner, self.joined, self.down = _block(32, 32), _block(96, 64, 1), _block(64, 64, stride=2)
        self.pyramid, self.neck = _block(192, 64, 1), _block(128, 64)
        self.heads = nn.ModuleList(nn.Conv2d(64, 4 * BINS + CLASSES, 1) for _ in range(2))

    def candidates(self, images: Tensor) -> list[Tensor]:
        """By image and cell: the box, the logit of each class, and the cell's centre."""
        kept, changed = self.stem(images).chunk(2, 1)
        fine = self.joined(torch.cat([kept, changed, changed + self.inner(changed)], 1))
        pooled = [self.down(fine)]
        for _ in range(2):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2)], 1))
        levels = [_decode(self.heads[0](fine), 8), _decode(self.heads[1](coarse), 16)]
        return [torch.cat(parts, 1) for parts in zip(*levels, strict=True)]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, scores and classes in one image."""
        boxes, logits, _ = (part[0] for part in self.candidates(image))
        scores, classes = logits.sigmoid().max(1)
        likely = scores > LEAST_SCORE
        boxes, scores, classes = boxes[likely], scores[likely], classes[likely]
        best = torchvision.ops.nms(boxes + classes[:, None] * 4096.0, scores, 0.45)[:100]
        return boxes[best], scores[best], classes[best]
