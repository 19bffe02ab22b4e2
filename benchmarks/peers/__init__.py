"""The same jobs in other tools."""
