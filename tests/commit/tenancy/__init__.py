"""A django-tenants app."""
