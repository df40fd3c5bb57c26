"""Image classifiers from timm and torchvision: convolutional networks, transformers, mixers and hybrids."""

from __future__ import annotations

from typing import Any

from bench.sweep.entries import Entry, picture

OTHER = (192, 256)  # the second size of an image whose height and width are dynamic
ODD = (199, 251)  # the same, for networks that need no multiple of their stride


def _timm(maker: str, side: int = 224, other: tuple[int, int] | None = None, layers: int = 1, **rest: Any) -> Entry:
    return Entry(maker, "timm", maker, **picture("image", side, other), layers=layers, **rest)


def _torchvision(maker: str, side: int = 224, other: tuple[int, int] | None = None, **rest: Any) -> Entry:
    return Entry(maker, "torchvision", maker, **picture("image", side, other), **{"layers": 1, **rest})


CONVOLUTIONAL = (
    _torchvision("alexnet"),
    _torchvision("vgg11_bn", part="features", other=ODD),
    _torchvision("squeezenet1_1", other=ODD),
    _torchvision("googlenet", config={"aux_logits": False, "init_weights": False}),
    _torchvision("shufflenet_v2_x1_0", dynamo=True),
    _torchvision("mnasnet1_0", other=ODD),
    _torchvision("mobilenet_v2", other=ODD, tuned=True),
    _torchvision("regnet_y_1_6gf", dynamo=True),
    _torchvision("resnet50", other=ODD, tuned=True),
    _torchvision("resnext50_32x4d", dynamo=True),
    _timm("convmixer_768_32"),
    _timm("convnext_tiny", other=OTHER, tuned=True),
    _timm("convnextv2_nano", dynamo=True),
    _timm("cspdarknet53", 256),
    _timm("densenet121", other=ODD, config={"block_config": (4, 4, 6, 4)}),
    _timm("dla34", other=OTHER),
    _timm("dpn68b"),
    _timm("eca_nfnet_l0"),
    _timm("ecaresnet26t", 256, dynamo=True),
    _timm("tf_efficientnet_b0", other=ODD),
    _timm("efficientnetv2_rw_t", dynamo=True),
    _timm("ese_vovnet19b_dw", other=ODD, layers=3),
    _timm("fasternet_t0", dynamo=True),
    _timm("focalnet_tiny_srf"),
    _timm("gcresnext26ts", 256),
    _timm("ghostnetv2_100"),
    _timm("hgnetv2_b0", other=OTHER),
    _timm("hrnet_w18_small"),
    _timm("inception_next_tiny", dynamo=True),
    _timm("inception_resnet_v2", 299),
    _timm("inception_v3", 299),
    _timm("lcnet_100", other=ODD, dynamo=True),
    _timm("mambaout_femto"),
    _timm("mixnet_s"),
    _timm("mobilenetv3_large_100", other=ODD, dynamo=True),
    _timm("mobilenetv4_conv_small"),
    _timm("mobileone_s1"),
    _timm("repghostnet_100"),
    _timm("repvgg_a0", other=ODD),
    _timm("res2net50_26w_4s", other=OTHER),
    _timm("resnest14d", dynamo=True),
    _timm("resnetblur50"),
    _timm("resnetv2_50x1_bit"),
    _timm("resnetv2_50d_evos"),
    _timm("rexnet_100"),
    _timm("selecsls42b"),
    _timm("skresnet18", other=OTHER),
    _timm("starnet_s1", dynamo=True),
    _timm("tresnet_m"),
    _timm("xception41", 299),
)

TRANSFORMERS = (
    _timm("vit_base_patch16_224", layers=2, tuned=True),
    _timm("beit_base_patch16_224"),
    _timm("cait_xxs24_224"),
    _timm("convit_tiny"),
    _timm("crossvit_tiny_240", 240),
    _timm("davit_tiny"),
    _timm("deit_small_distilled_patch16_224", layers=2, dynamo=True),
    _timm("eva02_small_patch14_336", 336, dynamo=True),
    _timm("gcvit_xxtiny", layers=2),
    _timm("hiera_tiny_224"),
    _timm("mvitv2_tiny"),
    _timm("nest_tiny"),
    _timm("pit_s_224"),
    _timm("pvt_v2_b1", other=OTHER),
    _timm("swin_tiny_patch4_window7_224", layers=2, tuned=True),
    _timm("swinv2_tiny_window8_256", 256, layers=2),
    _timm("tnt_s_patch16_224"),
    _timm("twins_svt_small"),
    _timm("vit_relpos_small_patch16_224", dynamo=True),
    _timm("volo_d1_224", dynamo=True),
    _timm("xcit_tiny_12_p16_224"),
)

MIXERS = (
    _timm("mixer_b16_224", dynamo=True),
    _timm("gmlp_s16_224", layers=2),
    _timm("resmlp_12_224", layers=2, dynamo=True),
    _timm("poolformer_s12", other=ODD),
    _timm("sequencer2d_s"),
)

HYBRIDS = (
    _timm("botnet26t_256", 256),
    _timm("caformer_s18"),
    _timm("coat_lite_tiny"),
    _timm("coatnet_nano_rw_224"),
    _timm("edgenext_xx_small", 256),
    _timm("efficientformer_l1"),
    _timm("efficientformerv2_s0"),
    _timm("efficientvit_b1"),
    _timm("efficientvit_m0"),
    _timm("fastvit_sa12", 256),
    _timm("halonet26t", 256, dynamo=True),
    _timm("lambda_resnet26t", 256),
    _timm("levit_128s"),
    _timm("maxvit_nano_rw_256", 256),
    _timm("mobilevit_s", 256),
    _timm("mobilevitv2_100", 256),
    _timm("nextvit_small", config={"depths": (1, 2, 5, 2)}, layers=3),
    _timm("repvit_m0_9"),
    _timm("shvit_s1"),
    _timm("swiftformer_xs"),
    _timm("tiny_vit_5m_224"),
    _timm("visformer_tiny", dynamo=True),
)

ENTRIES = (*CONVOLUTIONAL, *TRANSFORMERS, *MIXERS, *HYBRIDS)
