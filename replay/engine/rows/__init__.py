"""Rows as they pass between operators."""
