"""Small helpers that know nothing of tasks or rows."""
