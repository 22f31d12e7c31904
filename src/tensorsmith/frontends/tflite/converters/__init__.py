"""A module per family of TensorFlow Lite's operators. Importing this package registers them all."""

from tensorsmith.frontends.tflite.converters import (
    dense_layers,  # noqa: F401
    detection,  # noqa: F401
    flow_and_state,  # noqa: F401
    image_layers,  # noqa: F401
    lookups,  # noqa: F401
    moving_ops,  # noqa: F401
    numeric_ops,  # noqa: F401
)
