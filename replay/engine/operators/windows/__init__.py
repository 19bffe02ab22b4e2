"""Running and rolling columns."""
