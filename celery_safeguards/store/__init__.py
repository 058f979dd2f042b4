"""All SQL. Each query takes the connection to run on, so no router can redirect it."""
