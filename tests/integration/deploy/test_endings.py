"""When a task is ended without running, nothing in its workflow is left waiting."""

import pytest
from celery import chain, chord, current_app, states

from tests.integration.deploy import shapes, tasks
from tests.integration.deploy.helpers import run_known_task
from tests.integration.deploy.shapes import BAD, HARD_CASES, OK
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.corner,
    pytest.mark.deployment(
        tasks=[tasks],
        release="old",
        safeguards={"MAX_REQUEUES": 0, "RETIRED": ["retired"]},
        celery={"result_chord_retry_interval": 0.2},
    ),
]


def unfinished(site, workflows):
    return [
        (shape, [site.client.state(task_id) for task_id in task_ids])
        for shape, task_ids in workflows
        if any(site.client.state(task_id) not in states.READY_STATES for task_id in task_ids)
    ]


def start_all(bad):
    workflows = [(shape, []) for shape in HARD_CASES]
    for shape, task_ids in workflows:
        shapes.build(current_app, shape, task_ids, bad).delay()
    return workflows


@pytest.mark.parametrize(
    ("backend", "protocol", "bad"),
    [
        ("redis", 2, "novelty"),
        ("redis", 1, "novelty"),
        ("redis", 2, "retired"),
        ("sqlite", 2, "novelty"),
        ("sqlite", 1, "retired"),
    ],
)
def test_no_result_stays_pending(deploy, backend, protocol, bad):
    site = deploy(backend=backend, celery={"task_protocol": protocol})
    worker = site.start_worker()
    workflows = site.run(start_all, bad)
    wait_until(
        lambda: not unfinished(site, workflows),
        timeout=60,
        show=lambda: "\n".join(map(str, unfinished(site, workflows))),
    )
    assert "Could not" not in worker.logs()
    ended = "REVOKED" if bad == "retired" else "FAILURE"
    _, first_chain = workflows[0]
    assert list(map(site.client.state, first_chain)) == ["SUCCESS", ended, ended, ended]


@pytest.mark.parametrize(("backend", "protocol"), [("redis", 2), ("redis", 1), ("sqlite", 2)])
def test_each_errback_is_called_once(deploy, backend, protocol):
    site = deploy(backend=backend, celery={"task_protocol": protocol})
    site.start_worker()

    @site.run
    def failing():
        def build(shape):
            return shapes.build(current_app, shape, task_ids := []), task_ids

        workflow, task_ids = build(("chain", OK, BAD, OK))
        workflow.on_error(tasks.errback.s()).delay()
        failing = [task_ids[1]]
        for member in [
            BAD,
            ("chain", BAD, OK, OK),
            ("chain", BAD, ("group", OK, OK), OK),
            ("chord", BAD, OK, OK),
            ("chord", BAD, BAD, OK),
            ("chord", ("chord", BAD, OK, OK), OK, OK),
        ]:
            body = tasks.step.s().on_error(tasks.errback.s())
            failing.append(chord([build(member)[0], tasks.step.s()], body).delay().id)
        # Its errback is not for a step that never had its turn.
        chain(build(BAD)[0], tasks.step.s().on_error(tasks.errback.s())).delay()
        return failing

    for task_id in failing:
        site.ledger.wait_for("errback", task_id=task_id)
    site.ledger.wait_for("task_unknown", 9)
    run_known_task(site)
    assert sorted(site.ledger.values("errback", "task_id")) == sorted(failing)


@pytest.mark.parametrize("backend", ["rpc", None])
@pytest.mark.deployment(broker="rabbitmq")
def test_a_backend_that_keeps_nothing_does_not_hold_an_ending_up(deploy, backend):
    site = deploy(backend=backend)
    worker = site.start_worker()
    app = site.client.app
    workflow = chain(app.signature(BAD), app.signature(OK), app=app)
    result = workflow.on_error(app.signature("errback")).delay()
    site.ledger.wait_for("task_unknown")
    assert site.ledger.values("errback") == ["NotRegistered"]
    assert "Could not" not in worker.logs()
    if backend:
        wait_until(lambda: result.state == "FAILURE")
