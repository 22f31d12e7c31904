"""Importing this package registers a converter for every supported ATen operator."""

from tensorsmith.frontends.torch.converters import (
    arithmetic,
    control,
    indexing,
    layers,
    scalars,
    spectral,
    tensors,
)

__all__ = ["arithmetic", "control", "indexing", "layers", "scalars", "spectral", "tensors"]
