"""Measures where a model spends its time, kernel by kernel."""
