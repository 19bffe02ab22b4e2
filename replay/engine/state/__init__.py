"""What operators keep between cycles."""
