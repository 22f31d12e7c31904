"""Samples inputs, compares outputs, finds the first layer that differs, and times calls."""
