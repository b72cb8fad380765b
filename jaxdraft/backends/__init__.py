"""What runs the target, for replies and hidden states: the built-in model, or a server."""
