"""What the command line, the admin and the metrics share. The safeguards never call it."""
