"""`make upstream` fails on each difference from stock, and on a run that proves nothing."""

import pytest

from tools.upstream.comparison import Difference, Results, problems

STOCK = {"imported": False, "bootstep": False, "deferred": 0, "received": 9, "scoped": 0}
ALL_TASKS = {**STOCK, "imported": True, "bootstep": True, "deferred": 1}
EVIDENCE = {"stock": STOCK, "all-tasks": ALL_TASKS, "scoped": {**ALL_TASKS, "scoped": 8}}


def results(mode, *, exit_code=0, evidence=None, **tests):
    """One shard's results, in which `test_a` passed unless `tests` says otherwise."""
    tests = {"test_a": ["passed"], **tests}
    records = [{"collected": test} for test in tests]
    records += [{"test": test, "outcome": each} for test in tests for each in tests[test]]
    if evidence is not False:
        records.append({"evidence": {**EVIDENCE[mode], **(evidence or {})}})
    found = Results(mode)
    found.add_shard(f"{mode}-0", records, exit_code)
    return found


def test_equal_results_pass():
    tests = {"test_b": ["skipped"], "test_c": ["xfailed"], "test_d": ["rerun", "passed"]}
    stock, *others = (results(mode, **tests) for mode in EVIDENCE)

    assert problems(stock, others, {}) == []
    assert stock.counts() == {"passed": 1, "skipped": 1, "xfailed": 1, "rerun, passed": 1}


@pytest.mark.parametrize(
    ("reports", "shown"),
    [
        (["failed"], "failed"),
        (["skipped"], "skipped"),
        (["rerun", "passed"], "rerun, passed"),
        (["passed", "failed"], "passed, failed"),  # In its teardown.
        ([], "not run"),
    ],
)
def test_any_other_outcome_is_a_difference(reports, shown):
    found = problems(results("stock"), [results("scoped", test_a=reports)], {})

    assert found == [f"scoped: test_a: {shown} (stock: passed)"]


def test_a_test_that_only_one_side_collected_is_a_difference():
    stock, scoped = results("stock", test_b=["passed"]), results("scoped", test_c=["passed"])

    assert problems(stock, [scoped], {}) == [
        "scoped: test_b: not run (stock: passed)",
        "scoped: test_c: passed (stock: not run)",
    ]


def test_an_allowance_covers_one_outcome_of_one_test_in_one_mode():
    allowed = {Difference("scoped", "test_a", "passed", "rerun, passed"): "A reason."}

    def found(mode, **tests):
        return problems(results("stock"), [results(mode, **tests)], allowed)

    assert not found("scoped", test_a=["rerun", "passed"])
    assert found("scoped", test_a=["rerun", "failed"])
    assert found("all-tasks", test_a=["rerun", "passed"])


@pytest.mark.parametrize(
    ("mode", "evidence", "fact"),
    [
        ("stock", {"imported": True}, "imported"),
        ("all-tasks", {"deferred": 0}, "waited for the commit"),
        ("all-tasks", {"bootstep": False}, "bootstep"),
        ("all-tasks", {"scoped": 1}, "had a scope"),
        ("scoped", {"scoped": 0}, "had a scope"),
        ("scoped", False, "did not finish"),
    ],
)
def test_a_process_must_show_that_it_was_in_its_mode(mode, evidence, fact):
    stock, *others = (results(m, evidence=evidence if m == mode else None) for m in EVIDENCE)

    (problem,) = problems(stock, others, {})
    assert problem.startswith(f"{mode}-0: ")
    assert fact in problem


@pytest.mark.parametrize(("exit_code", "errors"), [(5, 0), (1, 1), (2, 1), (-9, 1)])
def test_a_shard_may_be_empty_but_not_broken(exit_code, errors):
    stock = results("stock")
    stock.add_shard("stock-1", [], exit_code)

    assert len(problems(stock, [], {})) == errors


def test_a_run_in_which_stock_passes_nothing_fails():
    stock, scoped = (results(mode, test_a=["skipped"]) for mode in ("stock", "scoped"))

    assert problems(stock, [scoped], {}) == [
        "stock: no test passed, so there is nothing to compare"
    ]


def test_a_failure_on_stock_is_not_excused_by_the_same_failure_with_the_plugin():
    stock, scoped = (results(mode, exit_code=1, test_b=["failed"]) for mode in ("stock", "scoped"))

    assert problems(stock, [scoped], {}) == ["stock: test_b: failed"]
