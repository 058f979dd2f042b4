"""Working beside other packages: celery-singleton and celery-once."""
