"""Tensor expressions, the schedule primitives, and their lowering to loops."""
