"""Optimizers and schedules. They know the roles of weights, not models."""
