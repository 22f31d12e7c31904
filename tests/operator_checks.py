"""Checks many uses of operators against expected values, at the cost of one build."""

from dataclasses import dataclass, field

import numpy as np

import tensorsmith as ts

_TOLERANCES = {"float16": 1e-3, "float32": 2e-5, "float64": 1e-12}


@dataclass
class Checks:
    """Each use is compiled, with every size open if `open_sizes`, and is also constant-folded."""

    open_sizes: bool = False
    uses: list = field(default_factory=list)

    def add(self, function, *arrays, expected, floor=0.0, **attributes):
        """Errors are relative to each expected element, or to `floor` if that is larger."""
        self.uses.append((function, list(map(np.asarray, arrays)), attributes, expected, floor))

    def verify(self):
        graph, feed, failures = ts.Graph(), {}, []
        for number, (function, arrays, attributes, _, _) in enumerate(self.uses):
            named = {f"x{number}_{at}": array for at, array in enumerate(arrays)}
            feed.update(named)
            values = [graph.input(name, self._shape(x), x.dtype) for name, x in named.items()]
            graph.output(f"y{number}", function(*values, **attributes))
        results = ts.compile(graph).run(feed).values()
        for result, (function, arrays, attributes, expected, floor) in zip(
            results, self.uses, strict=True
        ):
            for way, actual in {
                "compiled": result,
                "folded": function(*arrays, **attributes),
            }.items():
                try:
                    _assert_same(actual, np.asarray(expected), floor)
                except AssertionError as error:
                    operands = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
                    failures.append(f"{way} {function.__name__}({operands}) {attributes}: {error}")
        assert not failures, "\n\n".join(failures)

    def _shape(self, x):
        return [f"n{size}" for size in x.shape] if self.open_sizes else x.shape


def _assert_same(actual, expected, floor):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance := _TOLERANCES.get(expected.dtype.name):
        least = max(tolerance * floor, np.finfo(expected.dtype).tiny)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=least)
    else:
        np.testing.assert_array_equal(actual, expected)
