"""How each contender is used, by the book. Each module has:

- `SENDERS`: for each kind of task, the function that sends one when the transaction commits;
- `waiting()`: how many rows it has yet to send;
- `relay(count)`, if it has one: send a backlog of that many rows, and return.
"""
