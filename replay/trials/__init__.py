"""Measures capacity by running the query: paced trials that skip their idle time, within a limit of wall time."""
