"""One query on many processes, each with a share of the keys. A run in one process imports none of this."""
