import pytest


@pytest.mark.parametrize("env", [{}, {"CELERY_SKIP_CHECKS": "1"}], ids=["checks", "no-checks"])
def test_a_wrong_setting_stops_a_worker(site, env):
    worker = site.start_worker(wait=False, safeguards={"REQUEUE_DELY": 1}, env=env)
    assert worker.wait_for_exit() != 0
    assert "celery_safeguards.E002" in worker.logs()
    assert "Did you mean 'REQUEUE_DELAY'?" in worker.logs()
