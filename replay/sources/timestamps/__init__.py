"""Finding the time column, and reading its values as times."""
