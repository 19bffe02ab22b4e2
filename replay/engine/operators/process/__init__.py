"""The user's own handlers as an operator: rows in, timers on the data clock, and emitted rows out."""
