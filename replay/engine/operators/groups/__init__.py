"""Aggregates by key, and by key and time bucket."""
