"""Decides how each view is had: as another name for its operand's bytes, or as index arithmetic.

Exporters spell one transposition as a run of reshapes and transposes. Taken one by one, each
reshape would need the view before it in memory, so a run is judged by what it comes to as a whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorsmith.compiler.graph.graph import Node, Value
from tensorsmith.compiler.graph.layout import Layouts
from tensorsmith.compiler.graph.patterns import is_batched_product, is_view, pattern
from tensorsmith.compiler.ir.bounds import is_affine
from tensorsmith.compiler.ir.expr import Expr, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.traverse import substitute

_LONGEST_RUN = 6


class Views:
    """`aliases` need no kernel. `strided` views need no division in a reader's inner loops, and so
    cost nothing even inside a reduction."""

    def __init__(
        self,
        nodes: Sequence[Node],
        readers: Mapping[Value, Sequence[Node | None]],
        layouts: Layouts,
    ) -> None:
        self._readers = readers
        views = list(filter(is_view, nodes))
        reshapes = set(filter(layouts.is_alias, views))
        self.strided: set[Node] = set()
        carried: set[Node] = set()
        for node in views:
            runs = list(self._strided_runs(node))
            self.strided.update(run[0] for run in runs if len(run) == 1)
            # What a run starts with is free already if it is an alias.
            carried.update(*(run for run in runs if run[-1] not in reshapes))
        self.strided |= carried
        self.aliases = reshapes - carried

    def _strided_runs(self, last: Node) -> Iterator[list[Node]]:
        """The runs of views, from `last` backwards, that come to a strided one."""
        formula = pattern(last).formula
        axes = formula.axis if formula else ()
        consumers = self._readers.get(last.outputs[0], ())
        by_matrix = all(user and is_batched_product(user) for user in consumers)
        inner = set[Var](axes[-2:] if by_matrix else axes)
        run: list[Node] = []
        node: Node | None = last
        indices: Sequence[Expr] = axes
        while node and len(run) < _LONGEST_RUN:
            formula, view = pattern(node).formula, pattern(node).view
            if formula is None or view is None or not is_view(node):
                return
            run.append(node)
            positions = dict[Var, Expr](zip(formula.axis, indices, strict=True))
            indices = [substitute(index, positions) for index in view.indices]
            if all(is_affine(index, inner, Simplifier()) for index in indices):
                yield list(run)
            source = viewed(node)
            node = source.producer if len(self._readers[source]) == 1 else None


def viewed(node: Node) -> Value:
    """The operand that a view reads. It may have others, such as empty parts of a concatenation."""
    view = pattern(node).view
    pairs = zip(node.inputs, node.definition.operands, strict=True)
    return next(value for value, operand in pairs if view is not None and view.buffer is operand)
