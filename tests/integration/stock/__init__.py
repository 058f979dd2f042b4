"""What works with stock Celery works with us. Most of these tests also run without the plugin."""
