"""A run's plan, its step, and the loop around that. Start at `trainer`."""
