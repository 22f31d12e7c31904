"""Compiled functions as operators of TensorFlow and PyTorch."""
