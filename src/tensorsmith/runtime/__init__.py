"""Loads and calls compiled libraries. It needs NumPy and nothing of the compiler."""
