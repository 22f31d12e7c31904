"""TVM's targets, which are strings or dicts of options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextvars import ContextVar
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import tensorsmith as ts
from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tensorsmith.common.target import PROCESSORS
from tensorsmith.compat.wrappers import Wrapper, unwrap

# These only steered TVM's choice of schedules and libraries.
_HINTS = {"device", "keys", "libs", "model", "num-cores", "opt-level", "tag"}
_HINTS |= {"max_num_threads", "max_threads_per_block", "thread_warp_size"}
# LLVM's names of processors, and the most capable of ours that each can run.
_PROCESSORS = {
    r"nehalem|westmere|sandybridge|ivybridge|corei7(-avx)?": "x86-64-v2",
    r"core-avx2|haswell|broadwell|skylake|alderlake|znver[123]": "x86-64-v3",
    r"skylake-avx512|cascadelake|icelake-\w+|sapphirerapids|znver[45]": "x86-64-v4",
    r"(cortex|neoverse|apple)-\w+": "armv8-a",
}

_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target(Wrapper):
    """Inside `with target:` it is the default."""

    spelling = "tvm.target.Target"
    native: ts.Target

    def __init__(self, target: Any, host: Any = None) -> None:
        super().__init__(native_target(target, host))

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name=self.native.kind if self.native.gpu else "llvm")

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not _entered.get() and not allow_none:
            raise ArgumentError("no target is current", hint="use `with target:`")
        return next(reversed(_entered.get()), None)


def native_target(target: Any, host: Any = None) -> ts.Target:
    target = unwrap(target or Target.current() or "llvm")
    if isinstance(target, ts.Target):
        return target if host is None else on_host(target, native_target(host))
    options = _options(target)
    kind, host = options.pop("kind"), host or options.get("host")
    triple, cpu, arch = (options.pop(name, None) for name in ("mtriple", "mcpu", "arch"))
    # Code without an added feature still runs. Code with a removed one would not.
    if re.search(r"(^|[\s,'\"])-", str(features := options.pop("mattr", ""))):
        raise UnsupportedError(f"-mattr={features} removes a feature", hint="choose with -mcpu")
    if unknown := options.keys() - _HINTS - {"host"}:
        raise UnsupportedError(f"tensorsmith has no counterpart of the option -{min(unknown)}")
    if kind in ("llvm", "c"):
        cpu = next((ours for n, ours in _PROCESSORS.items() if re.fullmatch(n, cpu or "")), cpu)
        if cpu == "generic":
            architecture = ts.Target(triple or "cpu").processor.architecture
            cpu = next(p.name for p in PROCESSORS.values() if p.architecture == architecture)
        return ts.Target(triple or "cpu", cpu=None if cpu == "native" else cpu)
    native = ts.Target(kind, arch=arch)
    return native if host is None else on_host(native, native_target(host))


def on_host(target: ts.Target, host: ts.Target) -> ts.Target:
    """A GPU's target with another host. As in TVM, a CPU's target is its own host."""
    if target.gpu is None:
        return target
    return ts.Target(target.kind, host=host, arch=target.gpu.archs or None)


def _options(target: Any) -> dict[str, Any]:
    if isinstance(target, Mapping) and "kind" in target:
        return dict(target)
    if not isinstance(target, str) or not target.split():
        raise ArgumentTypeError(f"a target is a string, or a dict with a 'kind', got {target!r}")
    kind, *words = target.split()
    pairs = (word.lstrip("-").partition("=") for word in words)
    return {"kind": kind} | {"mtriple" if key == "target" else key: text for key, _, text in pairs}


def enabled(target: str) -> bool:
    """Whether code for `target` can be built. Whether it can run here is the device's `exist`."""
    if (kind := target.partition(" ")[0]) in ("cuda", "gpu"):
        return bool(find_spec("cuda") and find_spec("cuda.bindings"))
    return kind in ("c", "cl", "cpu", "llvm", "metal", "opencl", "rpc")
