"""From the file of a photo to 8-bit RGB."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tensorsmith.common.errors import FileError

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_HINT = "save it as a PNG, or its pixels as .npy"
# Values of TIFF's tags.
_WHITE_IS_ZERO, _YCBCR, _SIGNED, _IN_PLANES, _UNCOMPRESSED = 0, 6, 2, 2, 1


def open_photo(file: BinaryIO, path: str) -> Image.Image | None:
    """The photo as a viewer shows it: upright, in RGB, on white. None if `file` is no photo."""
    Image.init()
    try:
        stored = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        tags = getattr(stored, "tag_v2", {})
        if tags:
            _refuse_misread(stored.mode, tags)
        photo = _in_8_bits(ImageOps.exif_transpose(stored), tags)
        if photo.has_transparency_data:
            white = Image.new("RGBA", photo.size, "white")
            photo = Image.alpha_composite(white, photo.convert("RGBA"))
        return photo.convert("RGB")
    except UnidentifiedImageError:
        return None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read the photo {path}: {error}") from None


def _refuse_misread(mode: str, tags: Any) -> None:
    """Pillow decodes these kinds of TIFF to other pixels than they hold."""
    bits, is_raw = _bits(tags), tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED
    if _SIGNED in tags.get(Tag.SampleFormat, ()) or (bits > 16 and mode != "F"):
        raise FileError("signed and 32-bit integers have no known range", hint=_HINT)
    colours = tags.get(Tag.PhotometricInterpretation)
    is_plain = bits == 8 and mode in ("L", "P", "RGB", "RGBA", "CMYK") and colours != _WHITE_IS_ZERO
    has_planes = tags.get(Tag.PlanarConfiguration) == _IN_PLANES
    if (
        (has_planes and not is_plain and (is_raw or tags.get(Tag.SamplesPerPixel, 1) > 1))
        or (mode == "F" and tags.prefix == b"MM" and not is_raw)
        or (mode == "RGB" and colours == _YCBCR and is_raw)
    ):
        raise FileError("this kind of TIFF is not supported", hint=_HINT)


def _bits(tags: Mapping[int, Any]) -> int:
    return int(max(tags.get(Tag.BitsPerSample, (1,))))


def _in_8_bits(photo: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Pillow leaves deep grey as it is stored, and would clip it at 255."""
    if photo.mode != "F" and not photo.mode.startswith("I"):
        return photo
    stored = np.asarray(photo)
    levels = stored / (1 if photo.mode == "F" else 2 ** (_bits(tags) if tags else 16) - 1)
    if not 0 <= levels.min() <= levels.max() <= 1:
        raise FileError("floats beyond 0 to 1 have no known range", hint=_HINT)
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 1 - levels
    levels[stored == photo.info.get("transparency")] = 1
    return Image.fromarray(np.rint(levels * 255).astype(np.uint8))
