"""Comparing a mode's results with stock's."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

MODES = ("stock", "all-tasks", "scoped")


@dataclass(frozen=True)
class Evidence:
    """What one pytest process saw of the plugin."""

    imported: bool
    bootstep: bool
    #: How often the `deferred` signal was sent.
    deferred: int
    #: How many messages the worker received, and how many of them had a scope.
    received: int
    scoped: int

    def contradictions(self, mode: str) -> list[str]:
        """Each way in which the process was not in this mode."""
        has_plugin = mode != "stock"
        facts = {
            "the plugin was imported": (self.imported, has_plugin),
            "the bootstep was enabled": (self.bootstep, has_plugin),
            "a task waited for the commit": (self.deferred > 0, has_plugin),
            "a message had a scope": (self.scoped > 0, mode == "scoped"),
        }
        return [
            f"expected {wanted} for '{fact}'"
            for fact, (seen, wanted) in facts.items()
            if seen != wanted
        ]


@dataclass
class Results:
    """One mode's results, from all of its shards."""

    mode: str
    #: For each test, how its attempts ended, and any subtest, set-up or teardown that did not pass.
    reports: dict[str, list[str]] = field(default_factory=dict)
    evidence: list[Evidence] = field(default_factory=list)
    #: Why these results prove nothing.
    errors: list[str] = field(default_factory=list)

    def add_shard(self, name: str, records: Iterable[Mapping[str, Any]], exit_code: int) -> None:
        has_tests, evidence = False, None
        for record in records:
            if "collected" in record:
                has_tests = True
                self.reports[record["collected"]] = []
            elif "evidence" in record:
                evidence = Evidence(**record["evidence"])
            else:
                self.reports[record["test"]].append(record["outcome"])
        # pytest exits with 1 if a test failed, and with 5 if it had none to run.
        if exit_code not in ((0, 1) if has_tests else (5,)):
            self.errors.append(f"{name}: pytest exited with {exit_code}")
        if evidence:
            self.evidence.append(evidence)
            self.errors += [f"{name}: {text}" for text in evidence.contradictions(self.mode)]
        elif has_tests:
            self.errors.append(f"{name}: the probe after the last test did not finish")

    def outcome(self, test: str) -> str:
        """For example "passed", or "rerun, passed" for a test that needed a retry."""
        return ", ".join(self.reports.get(test, ())) or "not run"

    def counts(self) -> Counter[str]:
        return Counter(map(self.outcome, self.reports))


@dataclass(frozen=True)
class Difference:
    mode: str
    test: str
    stock: str
    outcome: str


def differences(stock: Results, other: Results) -> list[Difference]:
    return [
        Difference(other.mode, test, stock.outcome(test), other.outcome(test))
        for test in sorted(stock.reports.keys() | other.reports.keys())
        if stock.outcome(test) != other.outcome(test)
    ]


def problems(stock: Results, others: list[Results], allowed: Mapping[Difference, str]) -> list[str]:
    """All that fails the run, a line for each."""
    found = [error for results in (stock, *others) for error in results.errors]
    if not stock.counts()["passed"]:
        found.append("stock: no test passed, so there is nothing to compare")
    # A test that fails in every mode would hide whatever the plugin does to it.
    found += [
        f"stock: {test}: {stock.outcome(test)}"
        for test, reports in stock.reports.items()
        if "failed" in reports or not reports
    ]
    found += [
        f"{each.mode}: {each.test}: {each.outcome} (stock: {each.stock})"
        for results in others
        for each in differences(stock, results)
        if each not in allowed
    ]
    return found
