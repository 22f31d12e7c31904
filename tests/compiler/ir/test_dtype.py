import subprocess
import sys

PROGRAM = """
import sys
import numpy as np
from tensorsmith import lower, te

te.placeholder((1,), "float16")
assert "ml_dtypes" not in sys.modules
assert np.zeros(1, te.placeholder((1,), "bfloat16").dtype).itemsize == 2
"""


def test_bfloat16_is_loaded_when_it_is_first_named():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
