"""In the process that calls a task: send it if, and only if, the transaction commits."""
