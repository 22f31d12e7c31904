"""Checkpoints of transformers, which are traced like any PyTorch module."""
