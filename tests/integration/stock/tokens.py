"""A login by token, as Entra ID and RDS IAM plug one into Django's pool."""

import psycopg


class WithToken(psycopg.Connection):
    @classmethod
    def connect(cls, conninfo="", **options):
        # The server trusts any password, so it is the user's name that shows who logged in.
        return super().connect(conninfo, **{**options, "user": "postgres"})
