"""One reader for each kind of source. Each gives an `Input` for each file or object."""
