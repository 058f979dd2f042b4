"""The Celery back ends of `django.tasks`."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from django.db import transaction

from tests.integration.commit.helpers import end_leases, rolled_back
from tests.integration.tracking.helpers import wait_for_states
from tests.project import probes
from tests.support.producer import ProducerDied

TASKS = "tests.integration.other_packages.framework_tasks"
# The second needs Django 6.0, so it is tested only where it has been installed by hand.
PACKAGES = ["django_tasks_fennel", *filter(find_spec, ["django_tasks_celery"])]


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.deployment(
    tasks=[TASKS],
    safeguards={"ALL_TASKS": True},
    celery={"result_extended": True, "task_default_queue": "default"},
)
def test_with_all_tasks_they_have_the_safeguards(deploy, package):
    backend = {"BACKEND": f"{package}.CeleryBackend"}
    site = deploy(apps=["django_tasks_fennel"], settings={"TASKS": {"default": backend}})

    def enqueue():
        tasks = import_module(TASKS)
        with rolled_back():
            tasks.job.enqueue("rolled back")
        with transaction.atomic():
            transaction.on_commit(probes.die)
            probes.record("id", tasks.job.enqueue("committed").id)
            tasks.newer.enqueue()
            tasks.changed.enqueue("added")

    with pytest.raises(ProducerDied):
        site.start_producer().run(enqueue)
    end_leases(site)
    site.start_worker(pool="solo", queues=["default"], release="old")
    # The back end's wrapper hides the parameters of `changed`, so the old worker runs it.
    wait_for_states(site, succeeded=1, errored=1, parked=1)
    site.start_worker(pool="solo", queues=["default"])
    wait_for_states(site, succeeded=2, errored=1)
    assert (site.ledger.values("ran"), site.ledger.count("newer")) == (["committed"], 1)

    [task_id] = site.ledger.values("id")
    result = site.run(lambda: import_module(TASKS).job.get_result(task_id).return_value)
    assert result == "committed"
