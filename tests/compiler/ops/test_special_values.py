"""Special functions in float64, against SciPy."""

from functools import partial

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith.compiler.ops import gamma
from tensorsmith.compiler.ops.bessel import airy, bessel, orthogonal_polynomial

special = pytest.importorskip("scipy.special")

POSITIVE = np.array([1e-300, 1e-20, 1e-3, 0.2, 0.9, 1 + 1e-9, 1.9, 2.1, 3.3, 9.9, 19, 21, 60, 300])
BOTH = np.append(POSITIVE, -POSITIVE[:-4])
SHAPES, POINTS = np.meshgrid([1e-20, 0.1, 0.6, 4, 11, 250], POSITIVE)
SHARES = np.array([1e-300, 1e-9, 0.1, 0.4, 0.5 + 1e-9, 0.8, 1 - 1e-12])
CASES = {
    "lgamma": (gamma.lgamma, special.gammaln, np.append(BOTH[BOTH != 1 + 1e-9], 1.2)),
    "digamma": (gamma.polygamma, special.digamma, BOTH),
    "polygamma": (partial(gamma.polygamma, order=3), partial(special.polygamma, 3), POSITIVE[1:]),
    "zeta": (gamma.zeta, special.zeta, 1.01 + SHAPES[2:, :4], POINTS[2:, :4]),
    "lower": (gamma.incomplete_gamma, special.gammainc, SHAPES, POINTS),
    "upper": (partial(gamma.incomplete_gamma, upper=True), special.gammaincc, SHAPES, POINTS),
    "large": (gamma.incomplete_gamma, special.gammainc, np.full(3, 1e9), 1e9 + np.arange(3) * 9e3),
    "erfcx": (gamma.erfcx, special.erfcx, BOTH),
    "erfinv": (gamma.erfinv, special.erfinv, SHARES),
    "quantile": (gamma.normal_quantile, special.ndtri, SHARES),
    "airy": (airy, lambda x: special.airy(x)[0], BOTH[abs(BOTH) < 100]),
    "j1": (partial(bessel, kind="j", order=1), special.j1, BOTH),
    "y0": (partial(bessel, kind="y", order=0), special.y0, POSITIVE),
    "i1": (partial(bessel, kind="i", order=1), special.i1, BOTH),
    "k1": (partial(bessel, kind="scaled k", order=1), special.k1e, POSITIVE),
    "laguerre": (
        partial(orthogonal_polynomial, family="laguerre l"),
        lambda x, degree: special.eval_laguerre(degree.astype(int), x),
        *np.meshgrid([-2, 0.3, 7], [0.0, 1, 2.5, 6]),
    ),
}


@pytest.mark.slow
def test_they_have_eleven_digits():
    graph, feed = ts.Graph(), {}
    for name, (ours, _, *operands) in CASES.items():
        own = {f"{name}{at}": x for at, x in enumerate(operands)}
        graph.output(name, ours(*(graph.input(key, x.shape, x.dtype) for key, x in own.items())))
        feed |= own
    for name, found in ts.compile(graph).run(feed).items():
        _, theirs, *operands = CASES[name]
        np.testing.assert_allclose(found, theirs(*operands), rtol=1e-11, atol=1e-305, err_msg=name)
