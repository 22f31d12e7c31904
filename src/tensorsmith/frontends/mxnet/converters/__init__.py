"""A module per family of MXNet's operators. Importing this package registers them all."""

from tensorsmith.frontends.mxnet.converters import arithmetic, layers, tensors  # noqa: F401
