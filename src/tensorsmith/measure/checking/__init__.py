"""Compares a compiled model with an independent reference, and finds where they part."""
