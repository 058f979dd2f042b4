"""`@safe_task`."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from celery import Celery, Task, shared_task
from celery.local import Proxy

from celery_safeguards.compat import patches
from celery_safeguards.contrib import lock_keys, locks
from celery_safeguards.policy import Policy, declared
from celery_safeguards.producer import hooks
from celery_safeguards.revocation import check, errbacks
from celery_safeguards.scopes import Scopes, ScopeSpec
from celery_safeguards.task_types import SafeTask

P = ParamSpec("P")
R = TypeVar("R")


@overload
def safe_task(
    function: Callable[P, R], /, *, bind: Literal[False] = ..., **options: Any
) -> SafeTask[P, R]: ...


@overload
def safe_task(
    *,
    bind: Literal[True],
    scope: ScopeSpec | Sequence[ScopeSpec] | None = ...,
    on_commit: bool = ...,
    durable: bool = ...,
    once: bool | Mapping[str, Any] = ...,
    **options: Any,
) -> Callable[[Callable[Concatenate[Any, P], R]], SafeTask[P, R]]: ...


@overload
def safe_task(
    *,
    bind: Literal[False] = ...,
    scope: ScopeSpec | Sequence[ScopeSpec] | None = ...,
    on_commit: bool = ...,
    durable: bool = ...,
    once: bool | Mapping[str, Any] = ...,
    **options: Any,
) -> Callable[[Callable[P, R]], SafeTask[P, R]]: ...


def safe_task(
    function: Callable[..., Any] | None = None,
    /,
    *,
    bind: bool = False,
    scope: ScopeSpec | Sequence[ScopeSpec] | None = None,
    on_commit: bool = True,
    durable: bool = True,
    once: bool | Mapping[str, Any] = False,
    **options: Any,
) -> Any:
    """`shared_task` with the safeguards. It takes every Celery option too.

    :param scope: What `revoke` can skip the task by: a template over its parameters, a callable
        that takes them, or a list of either.
    :param on_commit: Whether a call inside a transaction waits for the commit.
    :param durable: Whether the task is written with the transaction, and so survives a crash
        just after the commit.
    :param once: Whether only one copy of each message may start. A dict is celery-once's option
        of the same name, and is passed on.
    """
    if function is not None and not callable(function):
        raise TypeError(f"safe_task takes its options by keyword: try scope={function!r}.")
    if isinstance(once, Mapping):
        options["once"], once = once, False
    for name, value in {"on_commit": on_commit, "durable": durable, "once": once}.items():
        if value not in (True, False):
            raise TypeError(f"safe_task's {name}= must be True or False, not {value!r}.")

    base = options.get("base") or Task
    _refuse_misspellings(options, base)

    def decorate(function: Callable[..., Any]) -> Any:
        if issubclass(type(function), Proxy | Task):
            raise TypeError(
                "@safe_task takes the place of @shared_task or @app.task: use it alone."
            )
        hooks.install()
        # Every project has `revoke_scope`, which installs these only when it is called.
        if function.__module__ != "celery_safeguards.tasks":
            hooks.install_for_waiting()
            patches.CALL.install(check.unless_item_is_revoked)
        if scope is not None:
            patches.ERRBACKS.install(errbacks.call_errbacks)
        scopes = Scopes([] if scope is None else scope, function, bind)
        policy = Policy(None if scope is None else scopes, on_commit, durable, bool(once))
        # Celery makes each option an attribute of the task's class, so any `base=` is left whole.
        ours: dict[str, Any] = {
            "safeguards_policy": policy,
            "scope_for": lambda _, /, **fields: scopes.filled_by(fields),
            "on_bound": classmethod(_guarding(policy, options.get("on_bound"))),
        }
        declared.append((function, {**options, **ours}))
        return shared_task(bind=bind, **{**options, **ours})(function)

    return decorate if function is None else decorate(function)


def _refuse_misspellings(options: Mapping[str, Any], base: type) -> None:
    """Celery takes any option, so `scopes=` would leave the task unprotected without a word."""
    for name in options:
        meant = get_close_matches(name, ("scope", "on_commit", "durable"), n=1, cutoff=0.9)
        if meant and not hasattr(base, name):
            raise TypeError(f"safe_task has no option {name!r}. Did you mean {meant[0]!r}?")


def _guarding(policy: Policy, users_hook: Any) -> Callable[[Any, Celery], None]:
    # Not sooner: the base may be an app's `task_cls`, and `task_annotations` replace methods.
    def on_bound(task_class: Any, app: Celery) -> None:
        # Another task may have this one's class as its base.
        owner = next(c for c in task_class.__mro__ if vars(c).get("safeguards_policy") is policy)
        if not vars(owner).get("safeguards_installed"):
            owner.safeguards_installed = True
            # Even with no scope: in a rolling deploy, a newer producer may know of one.
            check.install(owner, policy)
            locks.keep_through_retries(owner)
            if policy.scopes:
                lock_keys.install(owner, policy.scopes)
        if users_hook:
            users_hook.__get__(None, task_class)(app)
        else:
            super(owner, task_class).on_bound(app)

    return on_bound
