"""Durations, instants and the spellings of timestamps."""
