"""The published weights, the labels and the photo."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensorsmith.common.errors import Error, MissingPackageError

WEIGHTS = "timm/resnet18.a1_in1k"
_LABELS = "microsoft/resnet-50"

# How these weights were evaluated: the middle 95% of the shorter side, in ImageNet's statistics.
_SIDE, _CROP = 224, 0.95
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class UnavailableError(Error):
    """The hub did not deliver a file."""


def _extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingPackageError("the demo", module, extra="demo") from None


def _download(repository: str, name: str) -> Path:
    hub = _extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # The hub's client also lets its HTTP library's errors through.
        reason = type(error).__name__
        raise UnavailableError(
            f"Cannot fetch {repository} from the Hugging Face hub ({reason})"
        ) from None


def published_weights() -> dict[str, NDArray[Any]]:
    return dict(_extra("safetensors.numpy").load_file(_download(WEIGHTS, "model.safetensors")))


def labels() -> list[str]:
    names = json.loads(_download(_LABELS, "config.json").read_bytes())["id2label"]
    return [names[str(at)] for at in range(len(names))]


def cat() -> NDArray[np.float32]:
    """scikit-image's photo of a cat, as the network's input."""
    photo = Image.fromarray(_extra("skimage.data").chelsea())
    scale = int(_SIDE / _CROP) / min(photo.size)
    width, height = (round(side * scale) for side in photo.size)
    left, top = (width - _SIDE) // 2, (height - _SIDE) // 2
    photo = photo.resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(photo.crop((left, top, left + _SIDE, top + _SIDE))) / 255
    return np.ascontiguousarray(
        ((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None], np.float32
    )
