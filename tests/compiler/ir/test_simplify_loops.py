"""Simplified and unrolled loop nests, against interpreting them as they were."""

import numpy as np
from random_indices import COMPARISONS, seeded

from tensorsmith.compiler.ir.buffer import Buffer
from tensorsmith.compiler.ir.build import as_index, cast, minimum
from tensorsmith.compiler.ir.dtype import INT64
from tensorsmith.compiler.ir.expr import ZERO, Load, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.simplify_loops import simplify_loops
from tensorsmith.compiler.ir.stmt import For, If, Store, block
from tensorsmith.compiler.lang.interpret import interpret

size = Var("size", start=ZERO)
cells = Buffer("cells", INT64, (7,))


def random_nest(random, depth, variables):
    def index():
        a, b, number = random.choice(variables), random.choice(variables), random.randint(1, 4)
        return random.choice([a, a * number + b, a // number, (a + b) % number, minimum(a, number)])

    if depth == 0:
        at = (index() % 7,)
        return Store(cells, at, Load(cells, at) * 3 + cast(INT64, index()))
    if random.random() < 0.3:
        condition = random.choice(list(COMPARISONS.values()))(index(), index())
        return If(condition, *(random_nest(random, depth - 1, variables) for _ in range(2)))
    extent = random.choice([as_index(random.randint(0, 3)), index() % 4, size - 2])
    var = Var("i", start=ZERO, stop=extent)
    body = random_nest(random, depth - 1, [*variables, var, var])
    loop = For(var, extent, body, random.choice(["serial", "unrolled"]))
    return block(loop, random_nest(random, 0, variables))


@seeded(60)
def test_a_nest_computes_the_same(random):
    nest = random_nest(random, 3, [size])
    simple = simplify_loops(nest, Simplifier(), unroll=random.random() < 0.7)
    for count in (0, random.randint(1, 5)):
        before, after = np.arange(7), np.arange(7)
        interpret(nest, {size: count, cells: before})
        interpret(simple, {size: count, cells: after})
        assert (before == after).all()
