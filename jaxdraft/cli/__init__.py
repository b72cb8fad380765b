"""One module a command: the only place that wires stages together."""
