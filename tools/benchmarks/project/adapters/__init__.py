"""How each contender is used, by the book. Each module has:

- `SENDERS`: for each kind of task, the function that sends one when the transaction commits;
- `waiting()`, if it writes rows for Celery or is stock: how many it has yet to send;
- `unfinished()`, if its tasks note their starts: how many rows do not say that they succeeded;
- `relay(count)`, if it has one: send a backlog of that many rows, and return.
"""
