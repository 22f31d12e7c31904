"""Reads timm's plain ResNets, alone or as the backbone of a DETR, into transformers' own.

They compute the same, and so need neither timm nor a torchvision that fits the installed PyTorch.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from transformers import ResNetConfig

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNETS: dict[Any, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}


# A config, and how to rename the checkpoint's weights for it.
Renamed: TypeAlias = tuple[Any, dict[str, str] | None]


def timm_classifier(settings: dict[str, Any]) -> Renamed | None:
    """`settings` are those of a config.json that timm wrote."""
    sizes = _RESNETS.get(settings.get("architecture"))
    if not sizes or not settings.get("num_classes") or settings.get("model_args"):
        return None
    if settings.get("global_pool", "avg") != "avg":
        return None
    channels, *size = settings["pretrained_cfg"]["input_size"]
    config = ResNetConfig(**sizes, num_channels=channels)
    config.update({"image_size": size, "num_labels": settings["num_classes"]})
    config.id2label = dict(enumerate(settings.get("label_names", ()))) or config.id2label
    config.architectures = ["ResNetForImageClassification"]
    return config, _names("^", "") | {r"^fc\.": "classifier.1."}


def with_own_backbone(config: Any) -> Renamed:
    inner: Any = getattr(config, "backbone_config", None)
    sizes = getattr(inner, "model_type", None) == "timm_backbone" and _RESNETS.get(inner.backbone)
    if not sizes or inner.output_stride not in (None, 32) or min(inner.out_indices) < 1:
        return config, None
    taken = {"num_channels": inner.num_channels, "out_indices": inner.out_indices}
    config.backbone_config = ResNetConfig(**sizes, **taken)
    return config, _names(r"\.model\.", ".model.")


def _names(before: str, after: str) -> dict[str, str]:
    names = {}
    for at, (theirs, ours) in enumerate({"conv": "convolution", "bn": "normalization"}.items()):
        names[rf"{before}{theirs}1\."] = f"{after}embedder.embedder.{ours}."
        parts = {f"{theirs}{n + 1}": f"layer.{n}" for n in range(3)}
        for old, new in (parts | {rf"downsample\.{at}": "shortcut"}).items():
            for stage in range(4):
                pattern = rf"{before}layer{stage + 1}\.(\d+)\.{old}\."
                names[pattern] = rf"{after}encoder.stages.{stage}.layers.\1.{new}.{ours}."
    return names
