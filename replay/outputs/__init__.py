"""Where a table's rows go: snapshots, subscribers and files."""
