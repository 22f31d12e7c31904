"""What a library is compiled for: the system, the processor, and the sizes that schedules use."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensorsmith.errors import ArgumentError, ArgumentTypeError, UnsupportedError


@dataclass(frozen=True)
class Processor:
    """`features` are what the library checks for before it runs, named as the runtime names them."""

    name: str
    architecture: str
    model: str  # as `zig cc -mcpu` spells it
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Within an architecture, from the least capable to the most.
PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("x86-64", "x86_64", "x86_64", (), 16, 16),
        Processor("x86-64-v2", "x86_64", "x86_64_v2", _V2, 16, 16),
        Processor("x86-64-v3", "x86_64", "x86_64_v3", _V3, 32, 16),
        Processor("x86-64-v4", "x86_64", "x86_64_v4", _V4, 64, 32, l2_bytes=1 << 20),
        Processor("armv8-a", "aarch64", "generic", (), 16, 32),
    )
}
_DEFAULT_PROCESSORS = {"x86_64": "x86-64-v3", "aarch64": "armv8-a"}
_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_CPUINFO_NAMES = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm"}


@dataclass(frozen=True, init=False, repr=False)
class Target:
    """`Target("cpu")` is this machine. `Target("aarch64-linux-gnu")` names another by its triple.

    `cpu` picks the processor, such as "x86-64-v2" or "x86-64-v4".
    """

    triple: str
    processor: Processor

    def __init__(self, target: str = "cpu", *, cpu: str | None = None) -> None:
        if target in ("cuda", "opencl", "metal"):
            raise UnsupportedError(f"there is no {target} back end yet", hint='use "cpu"')
        native = target in ("cpu", "llvm")
        triple = _normal_triple(f"{platform.machine()}-{platform.system()}" if native else target)
        architecture = triple.partition("-")[0]
        choices = [p for p in PROCESSORS.values() if p.architecture == architecture]
        if cpu is None:
            cpu = _best_on_this_machine(choices) if native else _DEFAULT_PROCESSORS[architecture]
        processor = PROCESSORS.get(cpu)
        if processor not in choices:
            known = ", ".join(choice.name for choice in choices)
            raise ArgumentError(f"unknown {architecture} processor {cpu!r}", hint=f"use {known}")
        self.__dict__.update(triple=triple, processor=processor)

    def __repr__(self) -> str:
        return f"Target({self.triple!r}, cpu={self.processor.name!r})"


def as_target(target: str | Target) -> Target:
    if not isinstance(target, str | Target):
        raise ArgumentTypeError(f"a target is a string or a ts.Target, got {target!r}")
    return target if isinstance(target, Target) else Target(target)


def _normal_triple(triple: str) -> str:
    architecture, *rest = triple.lower().split("-")
    architecture = _ARCHITECTURE_ALIASES.get(architecture, architecture)
    system = [part for part in rest if part not in ("unknown", "pc")]
    if architecture not in _DEFAULT_PROCESSORS or system not in (["linux"], ["linux", "gnu"]):
        known = ", ".join(f"{name}-linux-gnu" for name in _DEFAULT_PROCESSORS)
        raise UnsupportedError(
            f"cannot compile for {triple!r}", hint=f"the targets are cpu, {known}"
        )
    return f"{architecture}-linux-gnu"


def _best_on_this_machine(choices: list[Processor]) -> str:
    def present(feature: str) -> bool:
        return _CPUINFO_NAMES.get(feature, feature.replace(".", "_")) in _cpu_flags()

    return [p.name for p in choices if all(map(present, p.features))][-1]


@cache
def _cpu_flags() -> frozenset[str]:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return frozenset()
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return frozenset(line[1].split() if line else ())
