import html
import re

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.db import connections
from django.test import Client
from django.urls import resolve
from django.utils.html import strip_tags

from celery_safeguards import pause, revoke
from celery_safeguards.admin import acting
from celery_safeguards.db import revocations
from celery_safeguards.models import Revocation, StoredMessage
from celery_safeguards.utils.timestamps import from_datetime, to_datetime
from tests.project.celery import app
from tests.support.operations import DAY, HOSTILE, column, fail_parked, listed, now, store

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]

OVERVIEW = "/admin/celery_safeguards/overview/"
MESSAGES = "/admin/celery_safeguards/storedmessage/"
REVOCATIONS = "/admin/celery_safeguards/revocation/"
TASK, ACT, REVOKE = f"{MESSAGES}task/", f"{MESSAGES}act/", f"{REVOCATIONS}revoke/"
PAUSES = "/admin/celery_safeguards/pause/"
PAUSE, RESUME, UNREVOKE = f"{PAUSES}pause/", f"{PAUSES}resume/", f"{REVOCATIONS}unrevoke/"
HISTORY = f"{MESSAGES}history/"
PERSIAN = "\u0645\u06cc\u200c\u0631\u0648\u0645"
PERMISSIONS = {
    *("view_storedmessage", "view_arguments", "replay_message", "discard_message"),
    *("view_revocation", "revoke_scope", "view_pause", "pause_scope"),
}


@pytest.fixture
def staff(django_user_model, client):
    def log_in_with(*codenames):
        user, _ = django_user_model.objects.get_or_create(username="staff", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return log_in_with


def ids_on(response):
    return [row["message"].task_id for row in response.context["rows"]]


def said(response):
    return " ".join(map(str, response.context["messages"]))


def confirm(client, asked):
    """Submit the confirmation page, as a browser would."""
    if asked.status_code != 200:
        return asked
    form = {}
    for name, text in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', asked.text):
        form.setdefault(name, []).append(html.unescape(text))
    address = html.unescape(re.search(r'action="([^"]*)" id="confirmation"', asked.text)[1])
    return client.post(address, {**form, "confirmed": "yes"}, follow=True)


@pytest.mark.parametrize("lacking", sorted(PERMISSIONS))
def test_each_permission_guards_its_own_part(staff, lacking):
    client, task_id = staff(*PERMISSIONS - {lacking}), store("held", args=["top secret"])
    errored = store("errored", error="ValueError: top secret")
    revoke("hidden-scope")
    pause("paused-scope")

    def is_allowed(response):
        assert response.status_code in (200, 302, 403)
        return response.status_code != 403

    def act(verb):
        return confirm(client, client.post(ACT, {"action": f"{verb} selected", "id": task_id}))

    pages = [client.get(OVERVIEW), client.get(MESSAGES), client.get(TASK, {"id": task_id})]
    pages += [client.get(TASK, {"id": errored}), client.get(HISTORY)]
    pages.append(client.get(f"{MESSAGES}scope/", {"scope": "x"}))
    confirmed = {"scope": "x", "confirmed": "yes"}
    allowed = {
        "view_storedmessage": any(map(is_allowed, pages)),
        "view_arguments": any("top secret" in page.text for page in pages),
        "view_revocation": "hidden-scope" in pages[0].text + client.get(REVOCATIONS).text,
        "replay_message": is_allowed(act("replay")) or column("due_at")[task_id] <= now(),
        "discard_message": is_allowed(act("discard")) or not listed(),
        "revoke_scope": any(is_allowed(client.post(url, confirmed)) for url in (REVOKE, UNREVOKE)),
        "view_pause": "paused-scope" in pages[0].text + client.get(PAUSES).text,
        "pause_scope": any(is_allowed(client.post(url, confirmed)) for url in (PAUSE, RESUME)),
    }
    with_it = {
        "view_storedmessage": {"view_arguments", "replay_message", "discard_message"},
        "view_revocation": {"revoke_scope"},
        "view_pause": {"pause_scope"},
    }
    assert {name for name, ok in allowed.items() if not ok} == {lacking, *with_it.get(lacking, ())}


def test_nothing_can_be_edited_or_changed_without_a_login_and_a_token(admin_client, admin_user):
    task_id = store()
    [row_id] = column("id").values()
    for page in ("add/", f"{row_id}/change/", f"{row_id}/delete/"):
        assert admin_client.get(MESSAGES + page).status_code == 404
    form, strict = {"action": "discard all", "confirmed": "yes"}, Client(enforce_csrf_checks=True)
    strict.force_login(admin_user)
    assert "/login/" in Client().post(ACT, form).url
    assert strict.post(ACT, form).status_code == 403
    assert admin_client.get(ACT, form).status_code == 302
    assert admin_client.post(f"{ACT}?older_than=30", {"action": "discard all"}).status_code == 400
    assert admin_client.post(ACT, form).status_code == 400
    assert admin_client.post(ACT, {**form, "snapshot": "x"}).status_code == 400
    nothing_ticked = admin_client.post(ACT, {"action": "discard selected"}, follow=True)
    assert "Select the messages" in nothing_ticked.text
    assert listed() == [task_id]
    assert resolve(ACT).func._non_atomic_requests == {"default", "other"}


def test_search_filters_and_pages_span_the_databases(admin_client):
    old = store("failed", "shop.Bill", age=DAY, marks={"scopes": ["x:1"]}, alias="other")
    many = [
        store("parked", "mail.send", queue="mail", alias=alias)
        for alias in ["default", "other"] * 60
    ]
    foreign = store(namespace="billing")
    for query, expected in [
        ({"q": "bill"}, [old]),
        ({"q": f" mail.send[{many[5]}] "}, [many[5]]),
        ({"q": "no such thing"}, []),
        ({"q": "bill", "task": "mail.send"}, []),
        ({"state": "failed"}, [old]),
        ({"queue": "celery"}, [old]),
        ({"task": "gone"}, []),
        ({"scope": "x:1"}, [old]),
        ({"older_than": "1h"}, [old]),
        ({"newer_than": "1h", "state": "failed"}, []),
        ({"namespace": "billing"}, [foreign]),
    ]:
        assert ids_on(admin_client.get(MESSAGES, query)) == expected, query
    first = admin_client.get(MESSAGES)
    second = admin_client.get(MESSAGES + first.context["next_page"])
    assert ids_on(first) + ids_on(second) == [old, *many]
    assert "121 messages" in second.text
    assert not second.context["next_page"]
    for query in ({"older_than": "soon"}, {"after": "x"}, {"q": "\0"}):
        assert 'class="problems"' in admin_client.get(MESSAGES, query).text


def test_the_overview_links_each_count_to_its_messages(admin_client):
    odd, foreign = store("parked", "a&b", queue="c d+"), store(namespace="items")
    links = re.findall(rf'href="({MESSAGES}\?[^"]+)"', admin_client.get(OVERVIEW).text)
    found = [ids_on(admin_client.get(html.unescape(link))) for link in links]
    assert found == [[], [odd], *[[]] * 8, [odd], [foreign]]


def test_odd_rows_show_as_text_on_every_page(admin_client, pickled):
    revoke(HOSTILE)
    confirm(admin_client, admin_client.post(PAUSE, {"scope": HOSTILE}))
    odd = [
        store(task=HOSTILE, task_id="../?&<script>", queue=HOSTILE, reason=HOSTILE, args=[HOSTILE]),
        store(envelope="{"),
        store("future", format=99),
        pickled,
    ]
    pages = [admin_client.get(page) for page in (OVERVIEW, MESSAGES, REVOCATIONS)]
    pages += [admin_client.get(TASK, {"id": task_id}) for task_id in odd]
    pages.append(admin_client.post(ACT, {"action": "discard all"}))
    pages.append(admin_client.post(REVOKE, {"scope": HOSTILE}))
    pages += [admin_client.get(PAUSES), admin_client.get(HISTORY)]
    for page in (f"{PAUSES}scope/", RESUME, UNREVOKE):
        pages.append(admin_client.get(page, {"scope": HOSTILE}))
    assert {page.status_code for page in pages} == {200}
    assert not any("<script>" in page.text or "\x1b" in page.text for page in pages)
    assert "args=[<bdi>&#x27;&lt;script&gt;" in pages[3].text
    gone = admin_client.get(TASK, {"id": "\0gone"})
    assert (gone.status_code, "No stored message" in gone.text) == (404, True)


@pytest.mark.parametrize(("verb", "left"), [("replay", "waiting"), ("discard", None)])
def test_an_action_is_confirmed_bounded_by_its_filter_and_logged(admin_client, verb, left):
    chosen, spared = store(alias="other"), store(task="shop.ship")
    address = f"{ACT}?task=shop.bill"
    asked = admin_client.post(address, {"action": f"{verb} all"})
    assert f"{verb.capitalize()} 1 message?" in asked.text
    assert column("state", "other") == {chosen: "failed"}
    later = store()

    assert "ed 1 message." in confirm(admin_client, asked).text
    assert column("state", "other").get(chosen) == left
    assert listed("--state", "failed") == [spared, later]
    assert app.AsyncResult(chosen).state == ("PENDING" if left else "REVOKED")
    [row] = LogEntry.objects.all()
    assert (row.user.username, row.object_id) == ("admin", chosen)
    assert row.change_message == f"{verb.capitalize()}ed."
    assert "shop.bill" in admin_client.get("/admin/").text


def test_a_ticked_task_is_found_after_a_requeue_has_moved_it(admin_client):
    task_id, spared = store("parked"), store("parked")
    asked = admin_client.post(ACT, {"action": "discard selected", "id": task_id})
    connections["default"].cursor().execute("UPDATE celery_safeguards_message SET id = id + 1")
    confirm(admin_client, asked)
    assert listed() == [spared]


def test_a_confirmed_filter_does_not_widen_while_the_question_waits(admin_client):
    store(task_id="bill", age=7200)
    spared = store(age=3000)
    by_id, by_age = f"{ACT}?q=bill", f"{ACT}?older_than=40m"
    asked = admin_client.post(by_id, {"action": "discard all"})
    confirm(admin_client, asked)
    confirm(admin_client, asked)  # With that id gone, the search matches by name.
    assert listed() == [spared]
    asked = admin_client.post(by_age, {"action": "discard all"})
    aged = store(age=7200)
    confirm(admin_client, asked)
    assert listed() == [aged]


@pytest.mark.parametrize("verb", ["replay", "discard"])
def test_what_fails_while_the_question_waits_is_left_alone(admin_client, verb):
    for _ in range(5):
        store(age=60)
    late = [store("parked", age=3600) for _ in range(45)]
    address = f"{ACT}?state=failed"
    asked = admin_client.post(address, {"action": f"{verb} all"})
    assert "5 messages?" in asked.text
    fail_parked()

    assert "ed 5 messages." in confirm(admin_client, asked).text
    assert listed("--state", "failed") == late


def test_a_task_that_was_on_its_queue_when_the_question_was_asked_is_left_alone(admin_client):
    store("parked", task_id="shared", age=5)
    asked = admin_client.post(ACT, {"action": "discard all"})
    back = [store("parked", age=3600), store("parked", task_id="shared", age=60)]
    confirm(admin_client, asked)
    assert listed() == back


def test_one_request_does_a_bounded_amount(admin_client, monkeypatch):
    monkeypatch.setattr(acting, "MAX_MESSAGES", 2)
    newest = [store(alias=alias) for alias in ("default", "other", "default")][-1]
    asked = admin_client.post(ACT, {"action": "discard all"})
    assert "Discard 2 messages?" in asked.text
    assert "For the rest" in asked.text
    confirm(admin_client, asked)
    assert (listed(), LogEntry.objects.count()) == ([newest], 2)


def test_one_request_stops_at_its_deadline(admin_client, monkeypatch):
    monkeypatch.setattr(acting, "MAX_SECONDS", 0)
    store(), store()
    done = confirm(admin_client, admin_client.post(ACT, {"action": "discard all"}))
    assert ("For the rest" in done.text, len(listed())) == (True, 1)


def test_a_large_confirmation_fits_the_limits_on_a_request(admin_client, settings):
    settings.DATA_UPLOAD_MAX_NUMBER_FIELDS, settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 6, 5000
    stored = [store() for _ in range(300)]
    asked = admin_client.post(ACT, {"action": "replay all"})
    count = int(re.search(r"Replay (\d+) messages\?", asked.text)[1])
    assert 10 < count < 300
    confirm(admin_client, asked)
    assert listed("--state=waiting", "--limit=0") == stored[:count]


def test_revoking_everything_takes_the_cutoff_that_was_confirmed(admin_client):
    both = {"scope": "x", "everything": "on", "before": "1h ago"}
    assert "not both" in admin_client.post(REVOKE, both).text
    asked = admin_client.post(REVOKE, {"scope": "x", "everything": "on"})
    later = now()
    confirm(admin_client, asked)
    cutoff = revocations.cutoffs(connections["default"], "project", ["x"])["x"]
    assert cutoff.covers(None)
    assert not cutoff.covers(later)
    assert to_datetime(cutoff.instant).isoformat() in asked.text


def test_revoking_takes_the_cutoff_that_was_confirmed(admin_client):
    def cutoffs():
        return revocations.cutoffs(connections["default"], "project", ["campaign:7"])

    assert (
        "no time zone"
        in admin_client.post(REVOKE, {"scope": "x", "before": "2020-01-01 10:00"}).text
    )
    asked = admin_client.post(REVOKE, {"scope": "campaign:7"})
    assert cutoffs() == {}
    resumed_at = from_datetime(revoke("another", created_before=None))
    assert "Revoked scope" in confirm(admin_client, asked).text
    assert cutoffs()["campaign:7"].instant < resumed_at
    assert LogEntry.objects.get().object_repr == "campaign:7"

    revoke(*(f"bulk:{number}" for number in range(100)), created_before=1)

    def scopes(**query):
        return [row.scope for row in admin_client.get(REVOCATIONS, query).context["cl"].result_list]

    assert scopes(q="CAMPAIGN") == scopes(covers="stamped", newer_than="1h") == ["campaign:7"]
    assert scopes(covers="everything") == ["another"]
    assert scopes(q="%") == scopes(namespace="billing") == []
    assert len({*scopes(), *scopes(p=2)}) == 102
    assert len(scopes(older_than="30 days")) == 100
    assert (
        "number with a unit" in admin_client.get(REVOCATIONS, {"older_than": 3}, follow=True).text
    )


def test_an_id_is_found_in_capitals_or_by_its_start_whatever_the_filters_say(admin_client):
    task_id = store("succeeded", alias="other", namespace="billing")
    filters = {"state": "failed", "task": "other", "scope": "x", "older_than": "9d"}
    for typed in (task_id.upper(), task_id[:8], f" {task_id[:13].upper()} "):
        assert ids_on(admin_client.get(MESSAGES, {"q": typed, **filters})) == [task_id]
        assert task_id in admin_client.get(TASK, {"id": typed}).text
    twins = [store(task_id=f"abcdef12-{end}") for end in "ab"]
    assert ids_on(admin_client.get(TASK, {"id": "abcdef12"}, follow=True)) == twins
    assert f"{TASK}?id=unknown" in admin_client.get(MESSAGES, {"q": "unknown"}).text


def test_a_scope_is_listed_in_every_state_and_only_a_chosen_state_replays_ended_tasks(admin_client):
    ours = {"marks": {"scopes": ["customer:42"]}}
    old = store("succeeded", age=2 * DAY, **ours)
    ended_lately = store("errored", age=DAY, ended_at=now(), **ours)
    recent = [store(state, **ours) for state in ("queued", "paused", "revoked", "failed")]
    store("errored", task="shop.ship")
    for query, expected in [
        ({"scope": "customer:42"}, [old, ended_lately, *recent]),
        ({"q": " customer:42 "}, [old, ended_lately, *recent]),
        ({"scope": "customer:42", "newer_than": "12h"}, [ended_lately, *recent]),
        ({"scope": "customer:42", "newer_than": "3d", "older_than": "30h"}, [old]),
        ({"q": "bill", "state": "errored"}, [ended_lately]),
    ]:
        assert ids_on(admin_client.get(MESSAGES, query)) == expected, query
    assert "Swap" in admin_client.get(MESSAGES, {"newer_than": "1h", "older_than": "2h"}).text

    asked = admin_client.post(f"{ACT}?scope=customer:42", {"action": "replay all"})
    assert "Replay 1 message?" in asked.text
    assert "errored or paused or queued or revoked are left alone" in asked.text
    by_name_and_time = f"{ACT}?state=errored&task=shop.bill&newer_than=1h"
    confirm(admin_client, admin_client.post(by_name_and_time, {"action": "replay all"}))
    assert listed("--state=waiting") == [ended_lately]


def test_a_confirmation_that_is_sent_twice_acts_once_and_says_so(admin_client):
    task_id = store("errored")
    asked = admin_client.post(ACT, {"action": "replay selected", "id": task_id})
    assert "Replayed 1 message." in said(confirm(admin_client, asked))
    connections["default"].cursor().execute("UPDATE celery_safeguards_message SET state='errored'")
    assert "1 message had just been replayed by admin." in said(confirm(admin_client, asked))
    assert column("state") == {task_id: "errored"}


def test_tasks_that_change_while_the_question_waits_are_left_alone_and_counted(admin_client):
    ticked = [store(task_id=name) for name in ("same", "waiting", "succeeded", "gone")]
    asked = admin_client.post(ACT, {"action": "discard selected", "id": ticked})
    cursor = connections["default"].cursor()
    cursor.execute("DELETE FROM celery_safeguards_message WHERE task_id = 'gone'")
    cursor.execute("UPDATE celery_safeguards_message SET state = task_id WHERE task_id <> 'same'")
    text = said(confirm(admin_client, asked))
    assert "Discarded 1 message." in text
    for now_is in ("waiting", "succeeded", "retried, or no longer stored"):
        assert f"Left 1 message alone: changed meanwhile, and now {now_is}." in text
    assert listed() == ["waiting"]


@pytest.mark.parametrize(
    ("back", "expected"),
    [(f"{TASK}?id=x",) * 2, *((bad, f"{MESSAGES}?") for bad in ("//a.invalid", "javascript:0"))],
)
def test_no_leads_back_to_the_page_that_asked_and_never_off_the_site(admin_client, back, expected):
    asked = admin_client.post(ACT, {"action": "replay selected", "id": store(), "back": back})
    assert f'<a href="{expected}">No, take me back' in asked.text


def test_whoever_may_view_messages_sees_who_did_what(admin_client, staff):
    task_id = store(marks={"scopes": ["shop:1"]})
    confirm(admin_client, admin_client.post(ACT, {"action": "discard selected", "id": task_id}))
    for address in (PAUSE, REVOKE):
        confirm(admin_client, admin_client.post(address, {"scope": "shop:1"}))
    viewer = staff("view_storedmessage")
    assert "Discarded by admin at 20" in viewer.get(TASK, {"id": task_id}).text
    scope_page = viewer.get(f"{MESSAGES}scope/", {"scope": "shop:1"})
    assert "Paused by admin at 20" in scope_page.text
    assert scope_page.context["actions"] == []

    def done(page, **query):
        return [row["done"] for row in viewer.get(page, query).context["entries"]]

    assert done(OVERVIEW) == done(HISTORY, before="x") == ["Revoked", "Paused", "Discarded"]
    assert done(HISTORY, action="pause") == ["Paused"]


def test_pausing_counts_first_and_a_link_alone_changes_nothing(admin_client):
    def paused(**query):
        return [row["scope"] for row in admin_client.get(PAUSES, query).context["pauses"]]

    for state in ("queued", "held", "succeeded"):
        store(state, marks={"scopes": ["customer:43"]})
    mistyped = admin_client.post(PAUSE, {"scope": "custmer:43"})
    assert "covers no task" in mistyped.text
    assert 'value="custmer:43"' in admin_client.get(PAUSE + mistyped.context["cancel_url"]).text
    asked = admin_client.get(PAUSE, {"scope": "customer:43", "confirmed": "yes"})
    assert ("covers 2 tasks" in asked.text, paused()) == (True, [])
    confirm(admin_client, asked)
    pause(*(f"bulk:{number}" for number in range(100)))
    assert paused(q="CUSTOMER") == ["customer:43"]
    assert len({*paused(), *paused(p=2)}) == 101
    confirm(admin_client, admin_client.get(RESUME, {"scope": "customer:43"}))
    assert paused(q="customer") == []
    assert "must not be empty" in admin_client.post(PAUSE, {"scope": " "}).text


def test_unrevoking_spares_a_cutoff_that_the_question_did_not_show(admin_client):
    def cutoffs():
        return revocations.cutoffs(connections["default"], "project", ["x"])

    revoke("x")
    stale = admin_client.get(UNREVOKE, {"scope": "x"})
    forever = {"scope": "x", "forever": "on"}
    assert "not both" in admin_client.post(REVOKE, {**forever, "before": "1h ago"}).text
    confirm(admin_client, admin_client.post(REVOKE, forever))
    asked_again = confirm(admin_client, stale)
    assert "revoked again" in asked_again.text
    assert cutoffs()["x"].instant == revocations.FOREVER
    assert "Forever" in admin_client.get(REVOCATIONS, {"covers": "forever"}).text
    assert "Unrevoked scope" in said(confirm(admin_client, asked_again))
    assert cutoffs() == {}


@pytest.mark.parametrize("scope", [f"shop:{PERSIAN}", "a\u200cb\n", " a ", r"a\u200cb"])
def test_a_scope_that_is_copied_from_a_page_is_the_same_scope(admin_client, scope):
    task_id = store(marks={"scopes": [scope]})
    page = admin_client.get(TASK, {"id": task_id}).text
    copied = html.unescape(re.search(r"scope/[^>]*><bdi>(.*?)</bdi>", page)[1])
    assert ids_on(admin_client.get(MESSAGES, {"scope": copied})) == [task_id]
    confirm(admin_client, admin_client.post(REVOKE, {"scope": copied}))
    assert list(Revocation.objects.using("default").values_list("scope", flat=True)) == [scope]


def test_persian_names_are_shown_and_searched_as_they_are(admin_client):
    task_id = store(task=f"shop.{PERSIAN}", queue=PERSIAN, reason=PERSIAN, args=[PERSIAN])
    found = admin_client.get(MESSAGES, {"q": PERSIAN, "queue": PERSIAN})
    assert ids_on(found) == [task_id]
    asked = admin_client.post(ACT, {"action": "replay all"})
    for page in (found, asked, admin_client.get(OVERVIEW), admin_client.get(TASK, {"id": task_id})):
        assert f"shop.{PERSIAN}" in page.text
        assert "u200c" not in strip_tags(page.text)


def test_a_revocation_links_to_what_it_skipped_and_to_no_other_revoked_task(admin_client):
    reasons = ["scope 'a' was revoked forever", "scope 'b' was revoked forever", "it was discarded"]
    ended = [store("revoked", marks={"scopes": ["a", "b"]}, task_id=each) for each in "123"]
    for task_id, reason in zip(ended, reasons, strict=True):
        StoredMessage.objects.using("default").filter(task_id=task_id).update(reason=reason)
    revoke("a", forever=True)

    def follow(page, text):
        return admin_client.get(html.unescape(re.search(f'href="([^"]*)">{text}', page.text)[1]))

    skipped = follow(follow(admin_client.get(REVOCATIONS), "<bdi>a<"), "See the 1 skipped")
    assert ids_on(skipped) == ["1"]
    asked = admin_client.post(skipped.context["act_url"], {"action": "replay all"})
    assert "Replay 1 message?" in asked.text
    assert "revoked" in " ".join(asked.context["warnings"])
    assert "Name the scope" in admin_client.get(MESSAGES, {"state": "skipped"}).text


def test_a_wrong_time_gets_examples_that_work_as_do_those_of_the_forms(admin_client):
    def errors(typed):
        listing = admin_client.get(MESSAGES, {"older_than": typed}).context["form"].errors
        asked = admin_client.post(REVOKE, {"scope": "x", "before": typed})
        form = asked.context.get("form")
        return [*listing.get("older_than", ()), *(form.errors["before"] if form else ())]

    refusals = errors("1530")
    assert len(refusals) == 2
    examples = re.findall(
        r"\d+[mh] ago|\d{4}-[\d-]+[T ][\d:]+(?:Z| UTC)",
        " ".join([*refusals, admin_client.get(REVOKE).text, admin_client.get(MESSAGES).text]),
    )
    assert len(set(examples)) == 4
    assert not any(map(errors, set(examples)))
