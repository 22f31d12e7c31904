"""Tells whether a weight has changed, mostly without reading it.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So its
storage is marked as copy-on-write. With no second owner that never copies, but PyTorch removes the
mark whenever it hands out a pointer that may be written through. Shapes and strides need no
check here, since Dynamo guards them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_C: Any = torch._C
_OWN_REFERENCES = 2  # the weight, and the storage's Python object
_marking = threading.Lock()
# For each storage, the count of `_marks` at which it was last marked.
_eras: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_marks = 0


def stamp(weight: torch.Tensor) -> Any:
    """Equal stamps mean equal contents. Memory that others can write to never has two alike."""
    global _marks
    storage = weight.untyped_storage()
    # PyTorch fixes the size of what it has lent to NumPy, and an array that lives owns it too.
    if not storage.resizable() and _C._storage_Use_Count(storage._cdata) > _OWN_REFERENCES:
        return object()
    with _marking:
        if not _C._is_cow_tensor(weight) or storage not in _eras:
            try:
                torch._lazy_clone(weight)
            except RuntimeError:  # It is not from PyTorch's own allocator.
                return object()
            _eras[storage] = _marks = _marks + 1
        return _eras[storage], weight.storage_offset()


def joint_stamp(weights: Sequence[torch.Tensor]) -> Any:
    """A quicker stamp for many weights. It changes whenever any storage is marked."""
    with _marking:
        if not all(map(_C._is_cow_tensor, weights)):
            return object()
        return _marks, [*map(_C._data_address, weights), *map(torch.Tensor.storage_offset, weights)]


class Snapshot:
    """The contents that a weight had when it was compiled."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._stamp = stamp(weight)
        self._storage = weakref.ref(weight.untyped_storage())
        self.contents = weight.detach().clone(memory_format=torch.contiguous_format)

    def is_replaced_by(self, weight: torch.Tensor) -> bool:
        """Whether the snapshot's storage is gone or is that of `weight`: no other model has it."""
        storage = self._storage()
        return storage is None or storage is weight.untyped_storage()

    def matches(self, weight: torch.Tensor) -> bool:
        current = stamp(weight)
        if current != self._stamp:
            if not torch.equal(_bits(weight), _bits(self.contents)):
                return False
            self._stamp, self._storage = current, weakref.ref(weight.untyped_storage())
        return True


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, so that a NaN equals itself, and as wide ones, which compare faster."""
    flat = tensor.detach().contiguous().view(-1).view(torch.uint8)
    is_whole = flat.numel() and flat.numel() % 8 == flat.storage_offset() % 8 == 0
    return flat.view(torch.int64) if is_whole else flat
