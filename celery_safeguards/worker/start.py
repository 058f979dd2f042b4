"""In the pool, around Celery's own tracer: a tracked task starts only if its claim is won."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from time import sleep
from typing import Any, NamedTuple

from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded

from celery_safeguards import claim as claims
from celery_safeguards import lifecycle
from celery_safeguards.claim import RELEASED, Claim, Ending, Paused, SentBack, cause_of_skip
from celery_safeguards.compat.celery import current_app, is_from_storing_success
from celery_safeguards.compat.pool import TraceResult, error_in
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import IfLost, Row, State
from celery_safeguards.lifecycle import DUPLICATE, EXPIRED, REVOKED_BY_ID
from celery_safeguards.message import Message
from celery_safeguards.relay import publisher, records
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log, threads
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe, printable
from celery_safeguards.utils.threads import PerProcess

SUCCEEDED = Ending(State.SUCCEEDED)
MAX_ERROR_LENGTH = 1000

#: The claims whose tasks are running in this very process.
running_here: set[int] = set()

#: The token and the claim of each task that was lately sent back. Its claim may have arrived late.
_sent_back: deque[tuple[int | None, int]] = deque(maxlen=100)

_environment: PerProcess[Environment] = PerProcess(Environment)


class Outcome(NamedTuple):
    """For the worker's main process."""

    #: For Celery. None if the task did not start.
    result: TraceResult | None
    #: None if there is nothing left to record.
    ending: Ending | None
    row_id: int | None = None
    #: See `Claim`.
    next_tries: Sequence[tuple[Row, float]] = ()


def run(trace: Callable[..., TraceResult], claim: Claim, name: str, *args: Any) -> Outcome:
    app = current_app()
    database = Database(claim.alias, outlives_rollback=True, for_task=True)
    limits = claim.message.headers.get("timelimit")
    database.timeout = claims.timeout(app.tasks[name], limits, database.connect_time)
    header = claim.message.header
    # Or, with a slow login, each late claim would drop the copy that follows it.
    if _sent_back and header.once is None:
        header.copy = dict(_sent_back.copy()).get(header.token, header.copy)
    is_won = None if claim.is_too_early else _claim_unless_away(app, database, claim)
    while is_won is None and (claim.needs_database or claim.may_be_copy):
        with suppress(SoftTimeLimitExceeded):
            if _send_back(app, claim):
                _sent_back.append((header.token, claim.id))
                return Outcome(None, RELEASED)
            sleep(1)
        is_won = _claim_unless_away(app, database, claim)
    if is_won is False:
        lifecycle.announce(claim.message.request(app, data_only=True), DUPLICATE)
        return Outcome(None, None)
    # Celery checks this itself, unless it could end another copy's task by that.
    has_expired = claim.may_be_copy and claim.message.has_expired()
    if claim.is_revoked or has_expired:
        skip = EXPIRED if has_expired else REVOKED_BY_ID
        lifecycle.finalize(app, claim.message.request(app, data_only=False), skip)
        return Outcome(None, Ending(State.REVOKED, skip.reason), claim.row_id)

    has_ended = None if is_won else _claim_later(app, claim)
    token = claims.current.set(claim)
    running_here.add(claim.id)
    try:
        result = trace(name, *args)
    except Exception as error:  # Not every pool tells its worker of this.
        if not is_from_storing_success(error):
            _record(database, claim, ending_of(error, claim))
            raise
        reason = f"its result could not be stored ({_name_of(error)})"
        if claim.message.request(app, data_only=False).chord:  # That would wait for ever.
            return Outcome(None, Ending(State.RUNNING, reason, is_restart=True), claim.row_id)
        _record(database, claim, Ending(State.SUCCEEDED, reason))
        raise
    finally:
        running_here.discard(claim.id)
        claims.current.reset(token)
        if has_ended:
            has_ended.set()
        records.flush_all()  # Its retry is on record before its end is.
    if isinstance(raised := error_in(result), Paused):
        return Outcome(None, None, claim.row_id)
    ending = ending_of(raised, claim)
    if raised and (next_tries := records.of(claim.alias).next_tries(header.token)):
        return Outcome(result, ending, claim.row_id, next_tries)
    # Before the ack: whatever brings the message back then finds its row as it should be. And only
    # the row can tell that a chord's member got as far as answering its chord.
    is_urgent = claim.if_lost == IfLost.RESTART or bool(claim.message.headers.get("group"))
    is_recorded = is_urgent and _record(database, claim, ending)
    return Outcome(result, None if is_recorded else ending, claim.row_id)


def run_untracked(trace: Callable[..., TraceResult], message: Message, *args: Any) -> TraceResult:
    with setting(claims.untracked, message):
        return trace(*args)


def ending_of(error: BaseException | None, claim: Claim) -> Ending:
    """By what the task raised. A reason has only the error's type: its text may quote arguments."""
    if error is None:
        return SUCCEEDED
    if isinstance(error, Retry):
        cause = "" if error.exc is None else f" after {_name_of(error.exc)}"
        return Ending(State.PASSED, f"it was retried{cause}")
    if isinstance(error, SentBack):
        return RELEASED
    if isinstance(error, Ignore):
        if skip := cause_of_skip(error):
            return Ending(State.REVOKED, printable(str(skip), 2000))
        return Ending(State.SUCCEEDED, "it was replaced, or raised Ignore")
    # With no `acks_late` the message is gone already, and Celery cannot requeue it.
    if isinstance(error, Reject) and error.requeue and claim.if_lost == IfLost.RESTART:
        return RELEASED
    text = "" if claim.is_hidden else _text_of(error)
    return Ending(State.ERRORED, f"it raised {_name_of(error)}", error=text)


def _text_of(error: BaseException) -> str:
    with suppress(Exception):  # Its `__str__` is the user's code.
        return printable(str(error), MAX_ERROR_LENGTH)
    return ""


def _name_of(error: object) -> str:
    return printable(getattr(error, "exc_cls_name", None) or type(error).__name__)


def _claim_unless_away(app: App, database: Database, claim: Claim) -> bool | None:
    try:
        return database.run(_environment(app).claim, claim)
    except Exception as error:  # The soft time limit too, if the database hangs.
        template = "Cannot read cutoffs or claims (%s). Tasks that need the database wait for it."
        log.once(logging.ERROR, "claims", template, describe(error))
        return None


def _send_back(app: App, claim: Claim) -> bool:
    """It is harmless if the message both stays here and arrives after all: the two are copies."""
    eta = datetime.now(timezone.utc) + timedelta(seconds=claims.countdown())
    headers = claim.message.headers
    if "task" in headers:
        headers = {**headers, "eta": eta.isoformat()}
    else:  # Under protocol 1 the ETA is in the body.
        sleep(1)
    again = replace(claim.message, headers=headers, header=replace(claim.message.header))
    result = publisher.for_callers(app).publish([again], may_leave=True)
    if not result.sent:
        template = "Cannot send tasks back to the broker (%s). They wait in this worker."
        log.once(
            logging.ERROR, "send back", template, describe(result.outage or result.refused[0][1])
        )
    return bool(result.sent)


def _claim_later(app: App, claim: Claim) -> threading.Event:
    """Keep trying while the task runs: a row that says `queued` would let a copy start."""
    has_ended, database = threading.Event(), Database(claim.alias, outlives_rollback=True)

    def keep_trying() -> None:
        while not has_ended.wait(1) and _claim_unless_away(app, database, claim) is None:
            pass

    if threads.are_available():
        threads.Job(keep_trying).start()
    return has_ended


def _record(database: Database, claim: Claim, ending: Ending) -> bool:
    with suppress(Exception):  # The worker's main process tries until it has worked.
        if claim.row_id is not None:
            ended = {claim.row_id: claim.id}
            return database.run(
                lifecycle.report, ended, ending, claim.is_hidden, may_skip_disk=True
            )
    return False
