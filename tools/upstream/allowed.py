"""The tests that are left out, and the differences from stock that are allowed."""

from tools.upstream.comparison import Difference

#: Each test with its reason.
LEFT_OUT = {
    "t/integration/test_inspect.py::test_Inspect::test_report_with_multiserver_result_backend": (
        "It sets the result back end to addresses that are not our private servers."
    ),
}

#: Each difference with its reason. A fault of the plugin is fixed, and never listed here.
ALLOWED: dict[Difference, str] = {}
