import json
import re

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

pytestmark = pytest.mark.filterwarnings(r"ignore:\s+The .* task attribute is deprecated")


def task(name, text="order_id", options=""):
    return f"@safe_task(name={name!r}, {options})\ndef function({text}): ...\n"


OLD = task("shop.send")


@pytest.mark.parametrize("new", ["billing.send", "shop.mail_receipt"])
def test_each_suggested_line_passes_the_check(releases, new):
    releases.write(OLD)
    source = task(new) + task("shop.unrelated", "other")

    out = releases.check(source, fails=True)

    assert "shop.send: there is no such task any more" in out
    lines = [json.loads(f"{{{line}}}") for line in re.findall(r'"RE\w+": .*', out)]
    assert lines == [{"RENAMED": {"shop.send": new}}, {"RETIRED": ["shop.send"]}]
    for line in lines:
        assert "is out of date" in releases.check(source, safeguards=line)


def test_a_task_that_was_there_before_is_not_suggested(releases):
    releases.write(OLD + task("billing.send"))
    assert '{"shop.send": "its.new.name"}' in releases.check(task("billing.send"), fails=True)


def test_renames_are_followed_to_their_end(releases):
    releases.write(OLD)
    chain = {"RENAMED": {"shop.send": "b", "b": "c"}}

    releases.check(task("c"), safeguards=chain)
    releases.check("", safeguards={**chain, "RETIRED": ["c"]})
    releases.check(OLD, safeguards=chain)  # As in a worker, the old name is the fallback.
    assert "RENAMED leads to c, and there is no such" in releases.check(
        task("b"), fails=True, safeguards=chain
    )
    out = releases.check(task("c", "order_id, copy", "queue='mail'"), True, safeguards=chain)
    assert "shop.send (now c): copy is a new required parameter" in out
    assert "shop.send (now c): the queue was celery, and is now mail" in out


def test_a_renamed_task_that_is_still_defined_is_not_the_one_that_runs(releases):
    releases.write(OLD)
    source = task("shop.send", "*args, **kwargs") + task("b", "order_id, copy")
    renamed = {"RENAMED": {"shop.send": "b"}}

    assert "copy is a new required" in releases.check(source, fails=True, safeguards=renamed)
    assert "accepts the 1 change above" in releases.write(source, safeguards=renamed)
    assert "is up to date" in releases.check(source, safeguards=renamed)


def test_a_renamed_app_needs_its_old_namespace(releases):
    releases.write(OLD)
    assert '"NAMESPACE": "shop"' in releases.check(OLD, fails=True, main="store")
    assert "is up to date" in releases.check(OLD, main="store", safeguards={"NAMESPACE": "shop"})


TOPIC = [Queue("celery"), Queue("mail", Exchange("all", "topic"), "mail.#")]


@pytest.mark.parametrize(
    ("options", "conf", "now"),
    [
        ("queue='mail'", {}, "mail"),
        ("", {"task_default_queue": "mail"}, "mail"),
        ("", {"task_routes": {"shop.*": "mail"}}, "mail"),
        ("queue='mail'", {"task_routes": {"shop.*": "other"}}, "mail"),
        ("", {"task_routes": [lambda *args, **kwargs: {"queue": "mail"}]}, "mail"),
        ("", {"task_annotations": {"*": {"queue": "mail"}}}, "mail"),
        ("queue='mail'", {"task_queues": TOPIC}, "mail"),
        ("queue='mail', routing_key='b'", {"task_queues": TOPIC}, "exchange all, routing key b"),
        ("exchange='a', routing_key='b'", {}, "exchange a, routing key b"),
        ("", {"task_routes": {"*": {"exchange": "a"}}}, "exchange a, routing key none"),
        ("queue='news'", {"task_queues": [Broadcast("news")]}, "news"),
    ],
)
def test_a_changed_route(releases, options, conf, now):
    releases.write(OLD)
    out = releases.check(task("shop.send", options=options), fails=True, **conf)
    assert f"shop.send: the queue was celery, and is now {now}.\n" in out
    assert "which no task uses any more" in out


def test_tasks_that_move_together_are_one_finding(releases):
    source = "".join(task(f"shop.{number}") for number in range(8)) + task("stays")
    releases.write(source)
    out = releases.check(source, fails=True, task_routes={"shop.*": "mail"})
    assert "shop.4 and 3 more: the queue was" in out
    assert "which other tasks still use" in out
    assert "1 problem found" in out


def test_the_same_queue_by_another_means_is_no_change(releases):
    releases.write(task("shop.send", options="queue='mail'"))
    assert "is up to date" in releases.check(OLD, task_routes={"shop.send": {"queue": "mail"}})


def test_a_router_that_needs_arguments_is_named_and_is_no_alarm(releases):
    releases.write(OLD)
    out = releases.check(OLD, task_routes=[lambda name, args, *_, **__: f"shard-{args[0]}"])
    assert "the queue is not checked:\n  shop.send\n" in out
