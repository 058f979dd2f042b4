import pytest

from tools.benchmarks.queues import WrongResult, verify


def test_a_duplicate_does_not_make_up_for_a_lost_task():
    with pytest.raises(WrongResult, match="of 3 tasks, 1 are missing, and there are 1 too many"):
        verify("stock", range(3), [0, 1, 1])
