"""A module per family of MXNet's operators. Importing this package registers them all."""

from tensorsmith.frontends.mxnet.converters import (
    math_ops,  # noqa: F401
    network_layers,  # noqa: F401
    rearranging,  # noqa: F401
)
