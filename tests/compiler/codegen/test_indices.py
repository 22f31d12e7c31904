"""Index arithmetic has 64 bits in C too, where a literal has 32."""

import pytest

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.compiler.codegen.c_expr import CNames, ExprPrinter, Lines
from tensorsmith.compiler.codegen.c_support import Support
from tensorsmith.compiler.ir.build import as_index


def test_literals_multiply_in_64_bits():
    product = as_index(70_000) * as_index(70_000)
    text = ExprPrinter(Support(), CNames(), Lines(), [product])(product)
    assert text == "(int64_t)70000 * 70000"


@pytest.mark.parametrize("vectorized", [False, True])
def test_large_multiples_of_an_index_are_exact(vectorized):
    values = te.compute((19,), lambda i: te.if_then_else(i < 9, 70_000, 80_000) * 2**30 + i * 2**30)
    schedule = te.create_schedule(values.op)
    if vectorized:
        schedule[values].vectorize(values.op.axis[0])
    expected = [((70_000 if i < 9 else 80_000) + i) * 2**30 for i in range(19)]
    assert ts.build(schedule, [values])().tolist() == expected
