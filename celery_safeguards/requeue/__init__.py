"""The deploy safeguard: keep a task that this worker cannot run, until one can."""
