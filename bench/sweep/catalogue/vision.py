"""Detection, segmentation, depth, restoration, flow and video, from torchvision and transformers."""

from __future__ import annotations

from typing import Any

from bench.sweep.entries import Cost, Entry, picture, signal

UNTRAINED = {"weights_backbone": None}
STAGES = ["stage1", "stage2", "stage3", "stage4"]
RESNET = {"model_type": "resnet", "depths": [1, 1, 1, 1]}
BOXES = ("logits", "pred_boxes")


def _torchvision(name: str, maker: str, size: Any, other: tuple[int, int] | None = None, **rest: Any) -> Entry:
    return Entry(name, "torchvision", maker, **picture("image", size, other), config=UNTRAINED, layers=1, **rest)


def _detector(name: str, maker: str, size: Any, **rest: Any) -> Entry:
    return _torchvision(name, maker, size, part="dense_heads", **rest)


def _image(name: str, maker: str, size: Any, other: tuple[int, int] | None = None, **rest: Any) -> Entry:
    return Entry(name, "transformers", maker, **picture("pixel_values", size, other), **{"layers": 1, **rest})


def _clip(maker: str, frames: int, side: int, **rest: Any) -> Entry:
    return Entry(maker, "torchvision", maker, (signal("clip", 3, frames, side, side),), layers=1, **rest)


def _video(name: str, maker: str, frames: int, **rest: Any) -> Entry:
    inputs = (signal("pixel_values", frames, 3, 224, 224),)
    return Entry(name, "transformers", maker, inputs, layers=1, cost=Cost.MEDIUM, **rest)


DETECTION = (
    _detector("faster_rcnn", "fasterrcnn_mobilenet_v3_large_fpn", 800),
    _detector("fcos", "fcos_resnet50_fpn", 512, cost=Cost.MEDIUM),
    _detector("ssd", "ssd300_vgg16", 300, cost=Cost.MEDIUM),
    _detector("ssdlite", "ssdlite320_mobilenet_v3_large", 320),
    _image(
        "detr",
        "DetrForObjectDetection",
        (640, 800),
        (480, 608),
        config={"backbone_config": RESNET | {"out_features": ["stage4"]}},
        cost=Cost.MEDIUM,
    ),
    _image(
        "deformable_detr",
        "DeformableDetrForObjectDetection",
        (480, 640),
        config={
            "backbone_config": RESNET | {"out_features": STAGES[1:]},
            "disable_custom_kernels": True,
            "decoder_layers": 2,
        },
        outputs=BOXES,
        cost=Cost.MEDIUM,
    ),
    _image(
        "rt_detr",
        "RTDetrForObjectDetection",
        640,
        outputs=(*BOXES, "enc_outputs_class"),
        ranked=BOXES,
        cost=Cost.MEDIUM,
    ),
    _image(
        "yolos",
        "YolosForObjectDetection",
        (512, 864),
        config={"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
        layers=2,
    ),
    _image("textnet", "TextNetModel", 640, (480, 736), outputs=("last_hidden_state",), cost=Cost.MEDIUM),
    _image(
        "vitpose",
        "VitPoseForPoseEstimation",
        (256, 192),
        config={
            "backbone_config": {"model_type": "vitpose_backbone", "num_hidden_layers": 1, "out_indices": [1]},
            "use_simple_decoder": False,
            "num_labels": 17,
        },
    ),
)

SEGMENTATION = (
    _torchvision("deeplab_v3", "deeplabv3_mobilenet_v3_large", 520, (385, 513), tuned=True),
    _torchvision("fcn", "fcn_resnet50", 520, cost=Cost.MEDIUM, dynamo=True),
    _torchvision("lraspp", "lraspp_mobilenet_v3_large", 520, dynamo=True),
    _image("segformer", "SegformerForSemanticSegmentation", 512, (384, 640), config={"num_labels": 150}),
    _image(
        "maskformer",
        "MaskFormerForInstanceSegmentation",
        384,
        config={"backbone_config": RESNET | {"out_features": STAGES}, "num_labels": 150},
        outputs=("class_queries_logits", "masks_queries_logits"),
        cost=Cost.MEDIUM,
    ),
    _image(
        "mask2former",
        "Mask2FormerForUniversalSegmentation",
        384,
        # With one decoder layer it predicts from its queries alone.
        config={"backbone_config": RESNET | {"out_features": STAGES}, "num_labels": 150, "decoder_layers": 2},
        outputs=("class_queries_logits", "masks_queries_logits"),
        cost=Cost.MEDIUM,
    ),
    _image(
        "sam",
        "SamVisionModel",
        1024,
        config={"global_attn_indexes": [1]},
        layers=2,
        cost=Cost.HEAVY,
        dynamo=True,
    ),
    _image(
        "vitdet",
        "VitDetModel",
        224,
        config={"window_block_indices": [0], "window_size": 8, "use_relative_position_embeddings": True},
        layers=2,
    ),
)

DEPTH_AND_RESTORATION = (
    _image(
        "depth_anything",
        "DepthAnythingForDepthEstimation",
        518,
        config={
            "backbone_config": {
                "model_type": "dinov2",
                "image_size": 518,
                "hidden_size": 384,
                "num_attention_heads": 6,
                "num_hidden_layers": 4,
                "out_indices": [1, 2, 3, 4],
                "reshape_hidden_states": False,
            }
        },
        cost=Cost.MEDIUM,
    ),
    _image("glpn", "GLPNForDepthEstimation", (480, 640), cost=Cost.MEDIUM),
    _image(
        "swin2sr",
        "Swin2SRForImageSuperResolution",
        64,
        config={"depths": [2], "num_heads": [6]},
    ),
    Entry(
        "raft",
        "torchvision",
        "raft_small",
        (signal("first", 3, 368, 496), signal("second", 3, 368, 496)),
        arguments={"num_flow_updates": 2},
        cost=Cost.MEDIUM,
    ),
)

BACKBONES = (
    _image("cvt", "CvtModel", 224, config={"depth": [1, 2, 3]}),
    _image("dinov3", "DINOv3ViTModel", 224, (256, 320), layers=2, dynamo=True),
)

VIDEO = (
    _clip("r2plus1d_18", 8, 112, cost=Cost.MEDIUM),
    _clip("r3d_18", 16, 112, cost=Cost.MEDIUM, dynamo=True),
    _clip("s3d", 16, 224, cost=Cost.MEDIUM),
    _clip("swin3d_t", 16, 224, cost=Cost.MEDIUM),
    _video("timesformer", "TimesformerModel", 8),
    _video("videomae", "VideoMAEModel", 16, dynamo=True),
)

ENTRIES = (*DETECTION, *SEGMENTATION, *DEPTH_AND_RESTORATION, *BACKBONES, *VIDEO)
