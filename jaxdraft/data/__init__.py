"""Samples, and the rows that training packs them into."""
