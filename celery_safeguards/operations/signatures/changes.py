"""What this code would do with the messages of a recorded release."""

import json
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from inspect import Parameter

from celery_safeguards import conf
from celery_safeguards.operations.signatures import fingerprints, parameters
from celery_safeguards.operations.signatures.release import (
    Contract,
    Finding,
    Release,
    is_retired,
    name_that_runs,
)
from celery_safeguards.utils.protocols import App
from celery_safeguards.worker.capabilities import parameters_of

#: Past this many new tasks that resemble one that has gone, none is suggested.
MAX_CANDIDATES = 30
MAX_TASKS_NAMED = 5


def findings(app: App, old: Release, new: Release) -> Iterator[Finding]:
    if old.namespace != new.namespace:
        yield Finding(
            f"The namespace was {old.namespace}, and is now {new.namespace}.",
            "Workers would leave the stored messages alone, and would miss every cutoff.",
            (f'Add to {conf.SETTING}: "NAMESPACE": {json.dumps(old.namespace)}',),
        )
    successors = _Successors(old, new)
    moved = defaultdict(list)
    for name, before in sorted(old.tasks.items()):
        if is_retired(name):
            continue
        if (runs := name_that_runs(app, name)) not in new.tasks:
            yield _gone(name, successors.guess(name))
            continue
        after = new.tasks.get(name) or new.tasks[runs]
        label = name if runs == name else f"{name} (now {runs})"
        yield from _parameters(label, before, after, _is_checked(app, runs, after))
        yield from _scopes(label, before, after)
        if before.queue and after.queue and before.queue != after.queue:
            moved[before.queue, after.queue].append(label)
    in_use = {contract.queue for contract in new.tasks.values()}
    for (was, now), names in moved.items():
        yield _moved(names, was, now, was in in_use)


def hiding_changes(app: App, release: Release) -> list[str]:
    """The tasks in whose calls a worker accepts any keyword."""
    return [
        name
        for name in sorted(release.tasks)
        if (seen := parameters_of(app.tasks[name])) is None
        or any(kind == Parameter.VAR_KEYWORD for _, kind, _ in seen)
    ]


def _is_checked(app: App, name: str, contract: Contract) -> bool:
    """Whether a worker sees the task's own parameters, and not a wrapper's."""
    seen = parameters_of(app.tasks[name])
    own = contract.parameters.parameters.values()
    return seen is not None and {each[:2] for each in seen} == {(p.name, p.kind) for p in own}


def _gone(name: str, successor: str | None) -> Finding:
    last = conf.settings().renamed.get(name, name)
    change = "there is no such task any more"
    if last != name:
        change = f"RENAMED leads to {last}, and there is no such task"
    old, new = json.dumps(last), json.dumps(successor or "its.new.name")
    renamed = f"it is now {successor}" if successor else "it was renamed"
    return Finding(
        f"{name}: {change}.",
        "Its messages would be parked, and then fail.",
        (
            f'If {renamed}, add to {conf.SETTING}: "RENAMED": {{{old}: {new}}}',
            f'If it is gone on purpose, add: "RETIRED": [{old}]',
        ),
    )


class _Successors:
    """The new tasks, by what they may have kept of an old one."""

    def __init__(self, old: Release, new: Release) -> None:
        self._old = old
        self._by_trait = defaultdict(list)
        for name in sorted(new.tasks.keys() - old.tasks.keys()):
            for trait in self._traits(name, new.tasks[name]):
                self._by_trait[trait].append(name)

    def guess(self, name: str) -> str | None:
        for trait in self._traits(name, self._old.tasks[name]):
            if 0 < len(candidates := self._by_trait[trait]) <= MAX_CANDIDATES:
                return get_close_matches(name, candidates, n=1, cutoff=0)[0]
        return None

    @staticmethod
    def _traits(name: str, contract: Contract) -> list[tuple[str, ...]]:
        """The most telling first. To take no parameters tells nothing by itself."""
        module, _, function = name.rpartition(".")
        text = parameters.dump(contract.parameters)
        return [
            ("function", function, text),
            ("function", function),
            ("module", module, text),
            *([("parameters", text)] if text else []),
        ]


def _parameters(
    label: str, before: Contract, after: Contract, is_checked: bool
) -> Iterator[Finding]:
    misfit = "be parked, and then fail" if is_checked else "fail with a TypeError"
    for change, calls, silently, remedy in parameters.breaks(before.parameters, after.parameters):
        outcome = f"{silently}. Nothing notices that at run time" if silently else misfit
        yield Finding(f"{label}: {change}.", f"{calls} would {outcome}.", (remedy,))


def _scopes(label: str, before: Contract, after: Contract) -> Iterator[Finding]:
    """A message has the scopes that its producer made, and those that its worker's release adds."""
    renamed = parameters.renames(before.parameters, after.parameters)
    was = {fingerprints.identity(scope, renamed): scope for scope in before.scopes}
    now = {fingerprints.identity(scope, {}): scope for scope in after.scopes}
    lost = [scope for key, scope in was.items() if key not in now]
    added = [scope for key, scope in now.items() if key not in was]
    if lost and added:
        remedies = ["Keep the old scope beside the new one for a release, and revoke both."]
        if any(map(fingerprints.is_callable, lost + added)):
            remedies.append("If the new code makes the very same text, nothing is wrong.")
        yield Finding(
            f"{label}: its scope was {' and '.join(lost)}, and is now {' and '.join(added)}.",
            "Revoking the old scope would miss new messages. Revoking the new one would miss old "
            "messages, where an old worker gets them.",
            tuple(remedies),
        )
    elif lost:
        yield Finding(
            f"{label}: it has lost the scope {' and '.join(lost)}.",
            "Revoking that scope would miss this task's new messages.",
            ("Keep the scope for as long as anything revokes it.",),
        )
    elif added:
        yield Finding(
            f"{label}: {' and '.join(added)} is a new scope.",
            "Revoking it also stops tracked tasks that are queued, unless an old worker gets them.",
            is_breaking=False,
        )


def _moved(names: list[str], was: str, now: str, is_in_use: bool) -> Finding:
    listed = ", ".join(names[:MAX_TASKS_NAMED])
    if len(names) > MAX_TASKS_NAMED:
        listed += f" and {len(names) - MAX_TASKS_NAMED:,} more"
    others = "which other tasks still use" if is_in_use else "which no task uses any more"
    return Finding(
        f"{listed}: the queue was {was}, and is now {now}.",
        f"Messages that were sent already, their retries and their held copies stay on {was}, "
        f"{others}. With no worker there, they would never run.",
        (f"Have workers read both {was} and {now} until the last of them has run.",),
    )
