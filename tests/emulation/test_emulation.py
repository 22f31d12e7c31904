"""The emulation notices what it is there to notice."""

import re

import numpy as np
import pytest
from emulation.backends import using
from gpu_kernels import add

import tensorsmith as ts

FAULTS = {
    "C[ts_thread.x + 9] = 0;": "reaches outside its buffers",
    "threadgroup float tile[63]; tile[ts_thread.x] = 0; C[0] = tile[0];": "outside a shared",
    "*(TSVector<float, 4>*)&C[1] = *(const TSVector<float, 4>*)A;": "misaligned",
    "if (ts_thread.x) threadgroup_barrier(mem_flags::mem_threadgroup);": "the same barrier",
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "finding"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_faulty_kernel_fails(body, finding, tmp_path):
    module, x = ts.build(*add(64)[:2], target="metal"), np.ones(64, "float32")
    head = re.match(r"(?s).*kernel void.*?\) \{", module.imported_modules[0].get_source())[0]
    (tmp_path / "faulty.metal").write_text(f"{head} {body} }}")
    module.import_module(ts.load_module(tmp_path / "faulty.metal"))
    with (
        pytest.raises(AssertionError, match=finding),
        using("metal-forward"),
        pytest.raises(RuntimeError, match="cannot run the kernels"),
    ):
        module(x, x)
