"""Searches for schedules and algorithms that beat the defaults on one machine."""

from tensorsmith.tuning.tuners import tune, tune_kernel

__all__ = ["tune", "tune_kernel"]
