"""The changes that a person asks for."""

from collections.abc import Mapping, Sequence

from celery_safeguards.store import sql
from celery_safeguards.store.rows import State
from celery_safeguards.store.schema import MESSAGES, REVOCATIONS
from celery_safeguards.store.sql import Connection


def restart(connection: Connection, marks: Mapping[int, str], owner: int) -> int:
    """End a lease: each row is due now, with these marks and no failed attempt."""
    cases = " ".join([f"WHEN {row_id:d} THEN %s" for row_id in marks])
    stays_parked = f"WHEN state = '{State.PARKED}' THEN"
    return sql.execute(
        connection,
        f"UPDATE {MESSAGES} SET owner = NULL, attempts = 0, due_at = {sql.now(connection)}, "
        f"marks = CASE id {cases} END, reason = CASE {stays_parked} reason ELSE '' END, "
        f"state = CASE {stays_parked} state ELSE '{State.WAITING}' END "
        f"WHERE id IN ({sql.integers(marks)}) AND owner = %s",
        [*marks.values(), owner],
    )


def delete_failed(connection: Connection, ids: Sequence[int]) -> int:
    """Leaves a row that someone has replayed meanwhile, or is replaying."""
    return sql.execute(
        connection,
        f"DELETE FROM {MESSAGES} WHERE id IN ({sql.integers(ids)}) "
        f"AND state = '{State.FAILED}' AND owner IS NULL",
    )


def delete_cutoffs(connection: Connection, keys: Sequence[str], until: int) -> int:
    """Leaves a scope that has been revoked again meanwhile."""
    return sql.execute(
        connection,
        f"DELETE FROM {REVOCATIONS} WHERE id IN ({sql.placeholders(len(keys))}) AND cutoff <= %s",
        [*keys, until],
    )
