import numpy as np
import pytest
import torch

import tensorsmith as ts
from tensorsmith.measure.checking.peers import open_check


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, input, Scale, times):  # noqa: A002
        self.calls += 1
        return {"tags": self.table(input) * Scale * times + self.calls}


def save(path, seed):
    torch.manual_seed(seed)
    examples = torch.ones(2, 3, dtype=torch.long), torch.ones(4), 2
    sizes = {0: torch.export.Dim("batch")}, None, None
    torch.export.save(torch.export.export(Tagger(), examples, dynamic_shapes=sizes), path)
    return path


@pytest.mark.slow
def test_an_exported_program_is_compared_with_eager(tmp_path):
    path, scale = save(tmp_path / "a.pt2", 0), {"Scale": [1, 2, 3, 4]}
    check = open_check(path, lambda model: ts.compile(model, constants=scale))
    report = check.run(check.typed(scale), {"input": (5, 3)})
    assert report.agrees and report.reference == "PyTorch"
    assert [output.name for output in report.outputs] == ["tags"]
    assert np.shape(report.inputs["input"]) == (5, 3)
    with pytest.raises(ts.Error, match="give the --constant"):
        check.run({}, {})
    other = open_check(save(tmp_path / "b.pt2", 1), None, check.module)
    assert not other.run(check.typed(scale), {}).agrees
