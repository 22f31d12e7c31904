"""From a photo to the tensor that an input takes."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from tensorsmith.cli.display import printable
from tensorsmith.common.errors import ArgumentError, ShapeError
from tensorsmith.runtime.abi import numpy_dtype
from tensorsmith.runtime.description import Parameter

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_PIXELS = 1 << 28


class Layout(StrEnum):
    NCHW = "nchw"
    NHWC = "nhwc"
    CHW = "chw"
    HWC = "hwc"


def _option(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=f"Photos: {help_text}", metavar=metavar, case_sensitive=False)


Resize = Annotated[str | None, _option("scale to this size, or the shorter side to S.", "HxW|S")]
Crop = Annotated[str | None, _option("then keep the middle, of this size.", "HxW|S")]
Axes = Annotated[Layout | None, _option("the order of axes, if the input's shape leaves it open.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="Photos: blue first.")]
White = Annotated[
    float | None, _option("the value of white.  [default: 1 for floats, 255 for integers]", "N")
]
Mean = Annotated[str | None, _option("subtract this, for all channels or each.", "M|M,M,M")]
Std = Annotated[str | None, _option("then divide by this.", "S|S,S,S")]


@dataclass(frozen=True)
class Preparation:
    """The options of `run` for photos, as they were typed."""

    resize: str | None = None
    crop: str | None = None
    layout: Layout | None = None
    bgr: bool = False
    white: float | None = None
    mean: str | None = None
    std: str | None = None


def prepare(photo: Image, parameter: Parameter, how: Preparation) -> NDArray[Any]:
    layout = _layout(parameter, how.layout)
    wanted = dict(zip(layout, parameter.shape or (), strict=True))
    photo = _cropped(_resized(photo, how.resize), how.crop)
    height, width = photo.height, photo.width
    if any(isinstance(n, int) and n != m for n, m in ((wanted["h"], height), (wanted["w"], width))):
        needed = (n if isinstance(n := wanted[axis], int) else "N" for axis in "hw")
        raise ShapeError(
            f"the photo is {height}x{width}, which does not fit the input {parameter}",
            hint=f"use --resize or --crop to make it {'x'.join(map(str, needed))}",
        )
    pixels = np.atleast_3d(np.asarray(photo.convert("L") if wanted["c"] == 1 else photo))
    values = _normalised(pixels[..., ::-1] if how.bgr else pixels, parameter, how)
    values = values.transpose(2, 0, 1) if layout.endswith("chw") else values
    summary = f"{height}x{width} {layout}, values from {values.min():.3g} to {values.max():.3g}"
    print(printable(f"photo for {parameter.name}: {summary}"), file=sys.stderr)
    return np.ascontiguousarray(values[None] if "n" in layout else values)


def _layout(parameter: Parameter, given: Layout | None) -> Layout:
    shape = parameter.shape or ()

    def fits(layout: Layout) -> bool:
        sizes = dict(zip(layout, shape, strict=False))
        channels, batch = sizes.get("c"), sizes.get("n", 1)
        has_colours = channels in (1, 3) or (given is not None and isinstance(channels, str))
        return len(layout) == len(shape) and has_colours and (batch == 1 or isinstance(batch, str))

    fitting = [layout for layout in ([given] if given else Layout) if fits(layout)]
    if len(fitting) == 1:
        return fitting[0]
    if given is None and len(shape) in (3, 4) and (fitting or str in map(type, shape)):
        raise ArgumentError(f"the input {parameter} leaves its layout open", hint="give --layout")
    raise ShapeError(
        f"the input {parameter} does not take one photo of 1 or 3 channels"
        + (f" as {given}" if given else "")
    )


def _sizes(text: str, option: str) -> list[int]:
    parts = re.split(r"\s*[xX,]\s*", text.strip())
    if len(parts) > 2 or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ArgumentError(f"cannot read {option} {text!r}", hint="write 224 or HEIGHTxWIDTH")
    return list(map(int, parts))


def _resized(photo: Image, option: str | None) -> Image:
    from PIL.Image import Resampling

    if option is None:
        return photo
    sizes = _sizes(option, "--resize")
    if len(sizes) == 1:
        sizes = [side * sizes[0] // min(photo.size) for side in (photo.height, photo.width)]
    height, width = sizes
    if height * width > _MOST_PIXELS:
        raise ArgumentError(f"--resize {option} makes {height}x{width} pixels, which is too many")
    return photo.resize((width, height), Resampling.BILINEAR)


def _cropped(photo: Image, option: str | None) -> Image:
    if option is None:
        return photo
    sizes = _sizes(option, "--crop")
    height, width = sizes[0], sizes[-1]
    if height > photo.height or width > photo.width:
        raise ShapeError(
            f"cannot crop {height}x{width} from a photo of {photo.height}x{photo.width}",
            hint="enlarge it with --resize",
        )
    top, left = round((photo.height - height) / 2), round((photo.width - width) / 2)
    return photo.crop((left, top, left + width, top + height))


def _per_channel(text: str | None, default: float, channels: int, option: str) -> NDArray[Any]:
    try:
        numbers = np.array([default] if text is None else text.strip("()[] ").split(","), float)
    except ValueError:
        numbers = np.array([])
    if len(numbers) not in (1, channels) or not np.isfinite(numbers).all():
        hint = f"give one number, or {channels} with commas between"
        raise ArgumentError(f"cannot read {option} {text!r}", hint=hint)
    return numbers


def _normalised(pixels: NDArray[Any], parameter: Parameter, how: Preparation) -> NDArray[Any]:
    dtype, is_float = numpy_dtype(parameter.dtype), "float" in parameter.dtype
    white = (1 if is_float else 255) if how.white is None else how.white
    mean = _per_channel(how.mean, 0, pixels.shape[2], "--mean")
    std = _per_channel(how.std, 1, pixels.shape[2], "--std")
    if not 0 < white < np.inf or not std.all():
        raise ArgumentError("--white must be positive, and --std must not be 0")
    if how.white is None and mean.max() > white:
        raise ArgumentError(
            f"--mean {how.mean} is brighter than white, which is {white}", hint="add --white 255"
        )
    values = (pixels * (white / 255) - mean) / std
    if is_float:
        return np.asarray(values, dtype)
    rounded = np.rint(values)
    if (rounded.astype(dtype) != rounded).any():
        raise ArgumentError(
            f"pixels from {rounded.min():g} to {rounded.max():g} do not fit the input {parameter}",
            hint="shift or scale them with --mean and --std",
        )
    return np.asarray(rounded, dtype)
