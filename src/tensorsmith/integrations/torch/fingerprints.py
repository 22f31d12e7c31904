"""Tells whether weights have changed, by reading them.

Nothing cheaper is right: a write through `.data`, NumPy, DLPack or a pointer leaves no other trace.
The hash is UMAC's NH, which runs at the speed of memory. Whatever the change to a row, its hash
stays the same for at most one key in 2 ** 32.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorsmith import te
from tensorsmith.compiler.driver.build_kernels import build
from tensorsmith.integrations import libraries
from tensorsmith.runtime.function import Function

_WORDS = 512
_ROW = np.dtype((np.uint64, _WORDS))
_KEY = np.random.default_rng(0).integers(2**32, size=(2, _WORDS), dtype=np.uint64)


@cache
def _hash_rows(threads: int) -> Function:
    rows = te.placeholder((te.var("n"), _WORDS), "uint64", name="rows")
    key, at = te.placeholder(_KEY.shape, "uint64", name="key"), te.reduce_axis((0, _WORDS))

    def hash_row(row: Any) -> Any:
        low, high = (((rows[row, at] >> 32 * i) + key[i, at]) & 0xFFFFFFFF for i in range(2))
        return te.sum(low * high, axis=at)

    hashes = te.compute(rows.shape[:1], hash_row, name="hashes")
    library = build(te.auto_schedule(hashes), [rows, key, hashes], name="main")
    return libraries.with_threads(library, threads)["main"]


class Fingerprints:
    """Reads one list of weights at each call. Dynamo guards their types, shapes and strides."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._addresses: list[int] = []
        self._readers: list[Callable[[], bytes]] = []

    def __call__(self, weights: Sequence[torch.Tensor]) -> list[bytes]:
        if (addresses := [*map(torch.Tensor.data_ptr, weights)]) != self._addresses:
            self._addresses, self._readers = addresses, [*map(self._reader, weights)]
        return [read() for read in self._readers]

    def _reader(self, weight: torch.Tensor) -> Callable[[], bytes]:
        """It holds the address alone, so that a weight which is replaced is freed."""
        last = sum(
            (size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True)
        )
        length = (last + 1) * weight.itemsize if weight.numel() else 0
        memory = memoryview((ctypes.c_char * length).from_address(weight.data_ptr()))
        count = length // _ROW.itemsize
        rest = memory[count * _ROW.itemsize :]
        if not count:
            return rest.tobytes
        rows, hashes = np.frombuffer(memory, _ROW, count), np.empty(count, np.uint64)
        hash_rows = _hash_rows(self._threads)

        def read() -> bytes:
            hash_rows(rows, _KEY, hashes)
            return hashes.tobytes() + rest

        return read
