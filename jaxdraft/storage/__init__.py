"""Prepared data, feature stores and the dumps of other trainers, on disk."""
