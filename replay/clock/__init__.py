"""Wall time, and the rules that move the data clock."""
