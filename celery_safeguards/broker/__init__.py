"""Publishing on connections of our own, which time out and say exactly what the broker has."""
