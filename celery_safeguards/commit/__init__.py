"""The commit safeguard: send a task if, and only if, its transaction commits."""
