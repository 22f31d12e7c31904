"""Interning: one node for each structure, for as long as it is in use."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.dtype import FLOAT32, FLOAT64
from tensorsmith.compiler.ir.expr import ZERO, Const, Load, Var


def test_constants_are_the_same_only_if_their_bits_and_types_are():
    assert Const(math.nan, FLOAT32) is Const(float("nan"), FLOAT32)
    assert Const(0.0, FLOAT32) is not Const(-0.0, FLOAT32)
    assert Const(1.0, FLOAT32) is not Const(1.0, FLOAT64)


def test_a_node_that_is_dropped_lets_go_of_its_parts():
    buffer = Buffer("x", FLOAT32, (1,))
    node, watched = Load(buffer, (ZERO,)) * 2 + 1, weakref.ref(buffer)
    del buffer
    assert watched() is not None
    del node
    assert watched() is None


def test_threads_get_the_same_nodes():
    x = Var("x")
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: [x * n + 1 for n in range(3000)], range(4)))
    assert len({id(node) for nodes in made for node in nodes}) == 3000
