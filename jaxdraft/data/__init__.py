"""Conversations, stored features and packed rows, in NumPy and Grain."""
