"""django-celery-results, whose results are rows in the same database."""

import pytest
from celery import chord
from django.db import transaction

from celery_safeguards import backends, lifecycle, pause, resume, revoke
from tests.integration.commit.helpers import end_leases, rolled_back, rows
from tests.integration.other_packages import tasks
from tests.integration.tracking.helpers import wait_for_states
from tests.project.probes import die
from tests.support.operations import safeguards
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(
    tasks=[tasks],
    apps=["django_celery_results"],
    celery={"result_backend": "django-db", "result_extended": True},
    safeguards={"RETIRED": ["retired"]},
)


def results(site):
    found = site.database.execute(
        "SELECT task_id, task_name, status FROM django_celery_results_taskresult"
    )
    return {task_id: (name, status) for task_id, name, status in found}


def test_each_ending_is_a_row_of_its_table(site):
    @site.run
    def _():
        def call_chord(name, *values):
            header = [tasks.job.s(value).set(task_id=value) for value in values]
            chord(header, tasks.gather.s().set(task_id=name)).delay()

        with rolled_back():
            call_chord("rolled back", "a", "b")
        with transaction.atomic():
            call_chord("whole", "c", "d")
            call_chord("broken", "e", "revoked")
        revoke("order:revoked")
        tasks.job.app.send_task("retired", task_id="retired")

    expected = {
        **dict.fromkeys("cde", ("job", "SUCCESS")),
        "whole": ("gather", "SUCCESS"),
        "revoked": ("job", "REVOKED"),
        "broken": (None, "FAILURE"),
        "retired": ("retired", "REVOKED"),
    }
    doomed = site.start_worker()
    wait_until(lambda: results(site) == expected, show=lambda: results(site))
    assert site.database.execute("SELECT * FROM django_celery_results_chordcounter") == []

    gate = site.hold("lost")
    site.run(lambda: tasks.job.apply_async(["lost"], task_id="lost"))
    gate.wait_for_arrival()
    site.start_worker(pool="solo")
    doomed.kill()
    expected["lost"] = ("job", "FAILURE")
    wait_until(lambda: results(site) == expected, show=lambda: results(site))
    wait_until(lambda: rows(site) == ["failed"])  # A row changes only once its task has ended.


def test_a_paused_chord_keeps_its_finished_members_through_the_clean_up(site):
    celery = {"result_backend": "django-db", "result_extended": True, "result_expires": 4}
    site.start_worker(celery=celery)

    @site.run
    def _():
        pause("order:slow")
        header = [tasks.job.s(value).set(task_id=value) for value in ("quick", "slow")]
        chord(header, tasks.gather.s().set(task_id="body")).delay()
        tasks.job.apply_async(["alone"], task_id="alone")

    wait_until(lambda: results(site).keys() == {"quick", "alone"})
    table = "django_celery_results_taskresult"
    site.database.execute(f"UPDATE {table} SET date_done = '2020-01-01'")
    is_old = f"SELECT task_id FROM {table} WHERE date_done < '2021-01-01'"
    wait_until(lambda: site.database.execute(is_old) == [("alone",)])
    site.run(lambda: tasks.job.app.backend.cleanup())
    site.run(lambda: resume("order:slow"))
    wait_until(lambda: results(site).keys() == {"quick", "slow", "body"})


def test_an_ending_outlives_the_loss_of_its_connection(site):
    site.start_worker(tasks=[tasks, "tests.integration.other_packages.cut_connection"])
    site.run(lambda: tasks.job.app.send_task("retired", task_id="retired"))
    site.ledger.wait_for("cut")
    expected = {"retired": ("retired", "REVOKED")}
    wait_until(lambda: results(site) == expected, show=lambda: results(site))


@pytest.mark.parametrize(
    ("module", "killed_at"),
    [(backends, "reopen_workflow"), (lifecycle, "replay")],
    ids=["before", "after"],
)
def test_a_member_that_is_replayed_while_its_chord_is_open_counts_once(site, module, killed_at):
    worker = site.start_worker(concurrency=2)
    with site.hold("slow"):

        @site.run
        def _():
            answered = tasks.breaks_once.s().set(task_id="first") | tasks.job.s()
            unanswered = tasks.job.s("slow").set(task_id="second") | tasks.gather.s()
            chord([answered, unanswered], tasks.gather.s().set(task_id="body")).delay()

        wait_for_states(site, errored=1, running=1)
        site.client.app.control.revoke("second", terminate=True, signal="SIGKILL")
        wait_for_states(site, errored=1, revoked=1)
    worker.kill()  # It remembers the revoked id.
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            setattr(module, killed_at, lambda *_: die())
            safeguards("replay", "--no-input", "first", "second")

    end_leases(site)
    site.manage("safeguards", "replay", "--no-input", "first", "second")
    site.start_worker(pool="solo")
    wait_until(lambda: results(site).get("body") == ("gather", "SUCCESS"))
