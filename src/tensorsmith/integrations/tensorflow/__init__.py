"""Compiled functions as TensorFlow operators.

Importing this registers the operator, which a SavedModel that uses it needs before it is loaded.
"""

from importlib.util import find_spec

from tensorsmith.common.errors import MissingPackageError

if find_spec("tensorflow") is None:
    raise MissingPackageError("the TensorFlow operator", "tensorflow", extra="tensorflow")

from tensorsmith.integrations.tensorflow.graphs import graph_replace
from tensorsmith.integrations.tensorflow.layer import Layer
from tensorsmith.integrations.tensorflow.native import export_operator
from tensorsmith.integrations.tensorflow.op_module import Function, Module

__all__ = ["Function", "Layer", "Module", "export_operator", "graph_replace"]
