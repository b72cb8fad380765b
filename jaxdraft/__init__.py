"""A JAX/Flax trainer for EAGLE-3 speculative-decoding drafters."""
