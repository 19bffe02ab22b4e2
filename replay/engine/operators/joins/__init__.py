"""As-of and natural joins."""
