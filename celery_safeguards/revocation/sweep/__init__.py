"""The sweep: take a revoked scope's messages out of the table and the Redis queues."""
