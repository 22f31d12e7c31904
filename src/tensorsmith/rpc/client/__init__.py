"""The side that asks: sessions, and the modules and tensors in them."""
