"""Which check each format of model gets."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tensorsmith.common.errors import UnsupportedError
from tensorsmith.frontends.formats import Format, format_of
from tensorsmith.runtime.module import Module

if TYPE_CHECKING:
    from tensorsmith.measure.checking.model_check import Check
    from tensorsmith.measure.checking.output_check import OutputCheck

# Each is in this folder, and is imported only when it is needed.
_CHECKS: dict[Format, str] = {
    "onnx": "model_check:Check",
    "torch": "against_eager:EagerCheck",
    "transformers": "against_transformers:TransformersCheck",
    "tflite": "against_litert:LiteRtCheck",
    "keras": "against_tensorflow:KerasCheck",
    "saved_model": "against_tensorflow:SavedModelCheck",
}


def open_check(
    model: Path, build: Callable[[Any], Module], library: Module | None = None
) -> Check | OutputCheck:
    if not (name := _CHECKS.get(format_of(model))):
        raise UnsupportedError(f"there is no runtime to check {model} against")
    check: Check | OutputCheck = resolve_name(f"{__package__}.{name}")(model, build, library)
    return check
