"""PyTorch programs, from torch.export to graphs. Only the modules inside import torch."""
