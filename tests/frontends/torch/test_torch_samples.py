"""PyTorch's own samples of its operators. `tests/torch_suite.py` runs any of them by name."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[2] / "torch_suite.py"
SHARES = 4
# How many operators compile. A share takes four minutes, so CI has room for one.
AGREEING = {0: 144}


@pytest.mark.slow
@pytest.mark.parametrize("share", AGREEING)
def test_operators_agree_with_eager_or_are_refused(share):
    done = subprocess.run(
        [sys.executable, SUITE, "", f"{share}/{SHARES}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    reports = done.stdout.replace("\n    ", "\t").splitlines()
    faults = [report.replace("\t", "\n    ") for report in reports if report.startswith("differs")]
    assert not faults, "\n".join(faults)
    assert sum(report.startswith("agrees") for report in reports) >= AGREEING[share]
