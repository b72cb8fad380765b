"""Generation, speculative decoding and acceptance."""
