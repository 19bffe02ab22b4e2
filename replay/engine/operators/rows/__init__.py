"""Operators that pass rows on, drop them or reorder them."""
