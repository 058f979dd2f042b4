"""`manage.py safeguards`."""
