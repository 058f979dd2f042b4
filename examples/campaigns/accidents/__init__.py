"""The demo's machinery: it forces accidents, and takes safeguards away. Not a model to copy."""
