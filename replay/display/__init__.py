"""Plots, progress, the live panel and the report."""
