"""Frames and files in; time-ordered batches out."""
