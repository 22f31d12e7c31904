"""A large matmul and ResNet-18 against torch on this machine's GPU, in float32 without TF32."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from kernel_speed import matmul
from timing import median_seconds, print_table, speed_up
from torch_resnet import published_resnet18

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.measure.comparison import compare

# Both engines queue this many calls before they wait, as a program that keeps a GPU busy does.
_QUEUED = 10


@dataclass(frozen=True)
class Gpu:
    """One device, as the target that we compile for and as torch names it."""

    target: ts.Target
    theirs: str

    @staticmethod
    def find() -> "Gpu | None":
        if torch.cuda.is_available() and ts.cuda().exist:
            arch = "sm_" + ts.cuda().compute_version.replace(".", "")
            return Gpu(ts.Target("cuda", arch=arch), "cuda")
        if torch.backends.mps.is_available() and ts.metal().exist:
            return Gpu(ts.Target("metal"), "mps")
        return None

    @property
    def ours(self) -> ts.Device:
        return getattr(ts, self.target.kind)()


@dataclass(frozen=True)
class Contest:
    name: str
    module: ts.Module
    reference: Callable[..., torch.Tensor]
    inputs: list[np.ndarray]


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(gpu: Gpu, size: int) -> Contest:
    a, b = (te.placeholder((size, size)) for _ in "ab")
    c = matmul(a, b)
    module = ts.build(te.auto_schedule(c.op, gpu.target), [a, b, c], gpu.target)
    inputs = [_normal(size, size, seed=seed) for seed in range(2)]
    return Contest(f"matmul {size}x{size}x{size}", module, torch.mm, inputs)


def network(gpu: Gpu, name: str, model: torch.nn.Module, *shape: int) -> Contest:
    images = _normal(*shape)
    module = ts.compile(model.cpu(), gpu.target, example_inputs=(torch.from_numpy(images),))
    return Contest(f"{name}, batch {shape[0]}", module, model.to(gpu.theirs), [images])


@torch.no_grad()
def measure(gpu: Gpu, contest: Contest, rounds: int, seconds: float = 0.3) -> list[str]:
    """A row of the table. Tensors stay on the device, and results must agree."""
    ours = [ts.tensor(array, gpu.ours) for array in contest.inputs]
    theirs = [torch.from_numpy(array).to(gpu.theirs) for array in contest.inputs]
    result, expected = contest.module(*ours), contest.reference(*theirs).cpu().numpy()
    verdict = compare(contest.name, result.numpy(), expected, 1e-4)
    assert verdict.agrees, verdict

    def per_call(call: Callable[[], Any], wait: Callable[[], None]) -> float:
        def batch() -> None:
            for _ in range(_QUEUED):
                call()
            wait()

        return median_seconds(batch, seconds) / _QUEUED

    engines = (
        (lambda: contest.module(*ours, result), gpu.ours.sync),
        (lambda: contest.reference(*theirs), getattr(torch, gpu.theirs).synchronize),
    )
    times = list(zip(*([per_call(*e) for e in engines] for _ in range(rounds)), strict=True))
    cells = (f"{statistics.median(taken) * 1e3:.3f}" for taken in times)
    return [contest.name, *cells, f"{speed_up(*times):.2f}x"]


def contests(gpu: Gpu) -> Iterator[Contest]:
    yield product(gpu, 4096)
    for batch in (1, 32):
        yield network(gpu, "ResNet-18", published_resnet18(), batch, 3, 224, 224)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if (gpu := Gpu.find()) is None:
        print("No GPU benchmark: it needs a CUDA or Metal device that torch can use too.")
        return
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(f"{gpu.ours.device_name}, with torch {torch.__version__}\n")
    rows = (measure(gpu, contest, options.rounds) for contest in contests(gpu))
    print_table(["Case", "tensorsmith (ms)", "Eager torch (ms)", "Speed-up"], rows)


if __name__ == "__main__":
    main()
