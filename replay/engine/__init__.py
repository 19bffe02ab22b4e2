"""The incremental query engine. It has no I/O and reads no clock."""
