"""Sums of products: how they are described, stored and multiplied, and their algorithms."""
