"""Lowering for GPUs: from bound loops to launches, and to what one thread does."""
