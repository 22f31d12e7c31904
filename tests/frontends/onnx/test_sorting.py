import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, run_cases
from support import normal

import tensorsmith as ts


def test_top_k_with_ties_and_a_run_time_k():
    x = Open([(normal(*shape) * 3).round() for shape in [(3, 40, 2), (1, 9, 2)]])
    k = Open([np.array([17]), np.array([9])])
    integers = (normal(4, 30) * 4).astype("int64")
    compare_cases(
        [
            Case("TopK", x, k, axis=1, outputs=2),
            Case("TopK", x, Const([1]), axis=-2, largest=0, outputs=2),
            Case("TopK", integers, Const([30]), largest=0, outputs=2),
            Case("TopK", x, Const([0]), outputs=2),
        ]
    )


def test_nan_is_the_largest():
    x = np.array([1, np.nan, np.inf, -2, np.nan], "float32")
    cases = (Case("TopK", x, Const([4]), largest=largest, outputs=2) for largest in (1, 0))
    [(_, descending, _, ascending)] = run_cases(*cases)
    assert (descending.tolist(), ascending.tolist()) == ([1, 4, 2, 0], [3, 0, 2, 1])


def test_k_is_an_attribute_before_opset_10():
    compare_cases([Case("TopK", normal(3, 8), k=3, outputs=2)], opset=9)


def test_k_beyond_the_axis_is_refused():
    with pytest.raises(ts.Error, match="cannot take 4 of 3 elements"):
        run_cases(Case("TopK", normal(3), np.array([4]), outputs=2))


def test_non_max_suppression():
    boxes = Open([abs(normal(2, count, 4)) for count in (200, 7, 0)])
    scores = Open([normal(2, 3, count).round(1) for count in (200, 7, 0)])
    limit, overlap = Const([2**63 - 1]), Const([0.3], "float32")
    given = np.array([5]), np.array([0.5], "float32"), np.array(0.2, "float32")
    compare_cases(
        [
            Case("NonMaxSuppression", boxes, scores, limit, overlap),
            Case("NonMaxSuppression", boxes, scores, *given, center_point_box=1),
            Case("NonMaxSuppression", boxes, scores),
        ],
        opset=11,
    )
