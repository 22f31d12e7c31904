"""Takes a model through compilation in stages, and checks and times it after each."""

from tensorsmith.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
