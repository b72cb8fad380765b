"""Writing a drafter for an engine, and loading one that any trainer wrote."""
