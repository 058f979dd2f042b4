"""In a worker: keep a task that it cannot run, until a worker can."""
