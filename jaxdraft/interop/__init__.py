"""Drafters in the PyTorch layouts that engines and other trainers use."""
