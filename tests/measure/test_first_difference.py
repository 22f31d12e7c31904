import pytest

from tensorsmith.measure.comparison import Comparison
from tensorsmith.measure.first_difference import first_difference

# Two branches take turns, and meet in "sum".
STEPS = ["left0", "right0", "left1", "right1", "left2", "right2", "sum"]
LIVES = {name: range(at, min(at + 2, 6)) for at, name in enumerate(STEPS)} | {"sum": range(6, 7)}


@pytest.mark.parametrize("needs_fusion", [False, True])
@pytest.mark.parametrize("culprit", [*STEPS, None])
def test_the_first_wrong_result_is_found_among_branches(culprit, needs_fusion):
    later = STEPS[STEPS.index(culprit) :] if culprit else []
    wrong = {name for name in later if name == "sum" or name[:4] == culprit[:4]}

    def compare(shown):
        is_hidden = needs_fusion and len(shown) == len(STEPS)
        return [Comparison(n, is_hidden or n not in wrong, 0, "") for n in STEPS if n in shown]

    found = first_difference(LIVES, compare)
    assert (found and found.name) == culprit
