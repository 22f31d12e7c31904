"""A library without kernels, through which a program that has no other can reach a GPU."""

from __future__ import annotations

from tensorsmith.driver.module import Lowered, make_module, silent
from tensorsmith.ir.program import Entry, Program
from tensorsmith.ir.stmt import NOTHING
from tensorsmith.runtime.gpu import Loadable
from tensorsmith.target import Target


def bare_library(kind: str) -> Loadable:
    program = Program((Entry("nothing", (), (), NOTHING, ()),), ())
    return make_module(lambda _: Lowered(program), Target(kind), silent)._image
