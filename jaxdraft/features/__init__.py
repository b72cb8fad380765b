"""Tokens to hidden states, from the built-in target or a vLLM server."""
