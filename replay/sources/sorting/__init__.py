"""Putting segments into time order, in memory or on disk."""
