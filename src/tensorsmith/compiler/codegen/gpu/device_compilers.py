"""From device kernels to the code that a library carries. A driver compiles mere source."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.common.errors import ArgumentTypeError
from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen.gpu import nvrtc
from tensorsmith.compiler.codegen.gpu.dialects import DIALECTS
from tensorsmith.compiler.codegen.gpu.image import DeviceImage
from tensorsmith.compiler.codegen.gpu.kernel_printer import device_source
from tensorsmith.compiler.ir.program import DeviceKernel
from tensorsmith.runtime.device_code import Code
from tensorsmith.runtime.registry import get_global_func

_METAL_CALLBACK = "tvm_callback_metal_compile"


def compile_device_code(kernels: Sequence[DeviceKernel], target: Target) -> DeviceImage:
    assert target.gpu
    dialect = DIALECTS[target.kind]
    source, symbols, checks = device_source(kernels, dialect)
    compiled: list[Code] = []
    if kernels and target.kind == "cuda":
        compiled = nvrtc.compile_cuda(source, target.gpu.archs)
    elif kernels and target.kind == "metal":
        compiled = _metal_library(source, target)
    codes = [*compiled, Code(dialect.suffix, 0, source.encode())]
    return DeviceImage(target.kind, codes, symbols, checks)


def device_compiler_key(target: Target) -> str | None:
    """Changes whenever the same source would give other code. None if there is no telling."""
    if target.kind == "metal" and get_global_func(_METAL_CALLBACK, allow_missing=True):
        return None
    return nvrtc.version() if target.kind == "cuda" else ""


def _metal_library(source: str, target: Target) -> list[Code]:
    callback = get_global_func(_METAL_CALLBACK, allow_missing=True)
    library = callback(source, target) if callback else None
    if library is None:
        return []
    if not isinstance(library, bytes | bytearray | memoryview) or not library:
        found = "no bytes" if isinstance(library, bytes | bytearray) else type(library).__name__
        raise ArgumentTypeError(f"{_METAL_CALLBACK} must return a metallib's bytes, got {found}")
    return [Code("metallib", 0, bytes(library))]
