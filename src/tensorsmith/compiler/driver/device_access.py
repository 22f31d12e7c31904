"""A library without kernels, which lends a program its way to a GPU, or its graph executor."""

from __future__ import annotations

from tensorsmith.common.target import Target
from tensorsmith.compiler.driver.compiled_module import make_module
from tensorsmith.compiler.driver.options import Options
from tensorsmith.compiler.driver.stages import Build
from tensorsmith.compiler.ir.program import Entry, Program
from tensorsmith.compiler.ir.stmt import NOTHING
from tensorsmith.runtime.gpu import Loadable


def bare_library(kind: str) -> Loadable:
    program = Program((Entry("nothing", (), (), NOTHING, ()),), ())
    build = Build(Options(Target(kind)), program=program, source={"executor": True})
    return make_module(build)._image
