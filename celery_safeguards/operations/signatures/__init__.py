"""`safeguards signatures`: what one release sends, and whether the next can run it."""
