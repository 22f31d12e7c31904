"""Graphs of operators, and the passes that turn one into a sequence of kernels."""
