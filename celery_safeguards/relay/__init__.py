"""Sending rows to the broker."""
