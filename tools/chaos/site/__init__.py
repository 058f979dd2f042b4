"""What runs inside the example's producers and workers."""
