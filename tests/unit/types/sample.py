"""For type checkers, which must flag the lines marked "wrong" and no others. It is never run."""

from typing import Any

from celery import chain, chord  # type: ignore
from celery.result import AsyncResult  # type: ignore

from celery_safeguards import SafeTask, revoke, safe_task


@safe_task
def bare(number: int) -> str:
    return str(number)


@safe_task(scope="x:{number}", acks_late=True)
def scoped(number: int, *, name: str = "") -> None: ...


@safe_task(bind=True, scope=[lambda number: "x"], once=True)
def bound(self: Any, number: int) -> None: ...


@safe_task
def label(number: int, unit: str, width: float = 0) -> str:
    return unit


@safe_task
def total(parts: list[str], *, separator: str) -> int:
    return 0


@safe_task
def nothing() -> None: ...


@safe_task
def spread(first: str, /, *numbers: int, **flags: bool) -> None: ...


text: str = bare(1)
scoped.delay(1, name="a").get()
bound.apply_async((1,), countdown=1)
bound.delay(1)
revoke(scoped.scope_for(number=1))
annotated: SafeTask[[int], str] = bare
any_task: SafeTask[..., Any] = label
any_task.s(1, 2, three=3)
bare.retry(countdown=bare.default_retry_delay)
bare.signature((1,), immutable=True).delay()

number: int = bare(1)  # wrong
bare.delay("1")  # wrong
scoped.delay(1, nam="a")  # wrong
scoped.delay_on_commit()  # wrong
bound.si(None, 1)  # wrong
bare.dealy(1)  # wrong
bound.apply_asnyc((1,))  # wrong
print(bare.max_retrys)  # wrong
bare.apply_async(1)  # wrong

label.s(1, "kg", 2.5)
label.s(number=1, unit="kg")
chain(bound.s(1), label.s("kg"), label.s(unit="kg", width=2), bare.s(), nothing.si())
(bare.s(1) | scoped.s(name="a") | bound.s()).delay()
chord([bare.s(1), bare.s(2)], total.s(separator=","))
label.s(2.5).delay(1, "kg")
label.s().delay(1, "kg")
spread.s(1, 2, loud=True)
nothing.s()

bare.s("1")  # wrong
bare.s(1, 2)  # wrong
bound.s(None, 1)  # wrong
label.s("kg", "kg")  # wrong
label.s(units="kg")  # wrong
label.s(unit=1)  # wrong
total.s(separator=1)  # wrong
scoped.s(1, "a")  # wrong
spread.s("a", "b")  # wrong
nothing.s(1)  # wrong
label.si("kg")  # wrong

text = bare.delay(1).get(timeout=1)
text = bare.apply_async((1,)).get()
text = bare.apply((1,)).get()
text = bare.AsyncResult(bare.delay(1).id).state
celerys: AsyncResult = bare.delay(1)  # type: ignore[type-arg, unused-ignore]
bare.delay(1).revoke()

number = bare.delay(1).get()  # wrong
number = bare.apply_async((1,)).get()  # wrong
number = bare.delay(1).id  # wrong
text = bare.delay(1).get(propagate=False)  # wrong
