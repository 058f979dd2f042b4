"""The tests that are left out, and the differences from stock that are allowed."""

from tools.upstream.comparison import Difference

#: Each test with its reason.
LEFT_OUT = {
    "t/integration/test_inspect.py::test_Inspect::test_report_with_multiserver_result_backend": (
        "It sets the result back end to addresses that are not our private servers."
    ),
}

#: Each difference with its reason. A fault of the plugin is fixed, and never listed here.
ALLOWED: dict[Difference, str] = {
    Difference(
        mode,
        "t/integration/test_tasks.py::test_tasks::"
        "test_task_sent_event_respects_publish_retry_limit",
        stock="passed",
        outcome="failed",
    ): (
        "It breaks the channel of the producer that it passes, and expects the task-sent event in "
        "Celery's private buffer of failures. We publish on the app's pool, so nothing fails."
    )
    for mode in ("all-tasks", "scoped")
}
