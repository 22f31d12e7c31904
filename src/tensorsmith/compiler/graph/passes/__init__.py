"""Passes. Each takes a graph and gives a new one."""
