"""One run: the query as declared, the cycle, and who turns it."""
