"""What type checkers see of a `safe_task`, and of the result of calling one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from celery.result import AsyncResult

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R_co = TypeVar("R_co", covariant=True)

if TYPE_CHECKING:
    # A subclass, so that it can be passed wherever Celery's own is expected.
    class TaskResult(AsyncResult, Generic[R_co]):  # type: ignore[misc]
        id: str

        @property
        def state(self) -> str: ...

        @property
        def status(self) -> str: ...

        @overload
        def get(
            self, timeout: float | None = ..., propagate: Literal[True] = ..., **options: Any
        ) -> R_co: ...

        @overload
        def get(
            self, timeout: float | None = ..., propagate: bool = ..., *more: Any, **options: Any
        ) -> R_co | BaseException: ...

        def get(self, *args: Any, **options: Any) -> Any: ...

        def ready(self) -> bool: ...

        def successful(self) -> bool: ...

        def failed(self) -> bool: ...

else:
    TaskResult = AsyncResult


class SafeTask(Protocol[P, R_co]):
    """For type checkers: a Celery task whose calls keep its function's parameter types."""

    name: str
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def run(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> "TaskResult[R_co]": ...

    def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def apply_async(
        self,
        args: Sequence[Any] | None = ...,
        kwargs: Mapping[str, Any] | None = ...,
        *more: Any,
        **options: Any,
    ) -> "TaskResult[R_co]": ...

    def apply_async_on_commit(
        self,
        args: Sequence[Any] | None = ...,
        kwargs: Mapping[str, Any] | None = ...,
        *more: Any,
        **options: Any,
    ) -> None: ...

    def apply(
        self,
        args: Sequence[Any] | None = ...,
        kwargs: Mapping[str, Any] | None = ...,
        *more: Any,
        **options: Any,
    ) -> "TaskResult[R_co]": ...

    def AsyncResult(self, task_id: str, **options: Any) -> "TaskResult[R_co]": ...

    # A workflow, or a later `delay`, puts its arguments in front of a signature's own.
    @overload
    def s(self) -> Any: ...

    @overload
    def s(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    @overload
    def s(
        self: "SafeTask[Concatenate[Any, Rest], Any]", *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Any: ...

    @overload
    def s(
        self: "SafeTask[Concatenate[Any, Any, Rest], Any]", *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Any: ...

    @overload
    def s(
        self: "SafeTask[Concatenate[Any, Any, Any, Rest], Any]",
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> Any: ...

    def si(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def map(self, it: Iterable[Any]) -> Any: ...

    def starmap(self, it: Iterable[Iterable[Any]]) -> Any: ...

    def chunks(self, it: Iterable[Iterable[Any]], n: int) -> Any: ...

    def scope_for(self, **fields: Any) -> str:
        """The one scope of this task that these parameters fill."""
        ...

    # The rest of Celery's `Task`, by name: a `__getattr__` would let every misspelling through.
    add_around: Callable[..., Any]
    add_to_chord: Callable[..., Any]
    add_trail: Callable[..., Any]
    after_return: Callable[..., Any]
    annotate: Callable[..., Any]
    before_start: Callable[..., Any]
    bind: Callable[..., Any]
    on_bound: Callable[..., Any]
    on_failure: Callable[..., Any]
    on_replace: Callable[..., Any]
    on_retry: Callable[..., Any]
    on_success: Callable[..., Any]
    pop_request: Callable[..., Any]
    push_request: Callable[..., Any]
    replace: Callable[..., Any]
    retry: Callable[..., Any]
    send_event: Callable[..., Any]
    shadow_name: Callable[..., Any]
    signature: Callable[..., Any]
    signature_from_request: Callable[..., Any]
    start_strategy: Callable[..., Any]
    subtask: Callable[..., Any]
    subtask_from_request: Callable[..., Any]
    update_state: Callable[..., Any]

    MaxRetriesExceededError: type[Exception]
    OperationalError: type[Exception]
    Request: Any
    Strategy: Any
    __wrapped__: Any
    abstract: bool
    acks_late: bool
    acks_on_failure: bool | None
    acks_on_failure_or_timeout: bool
    acks_on_timeout: bool | None
    app: Any
    autoretry_for: Sequence[type[BaseException]]
    backend: Any
    compression: str | None
    default_retry_delay: float
    dont_autoretry_for: Sequence[type[BaseException]]
    exchange: Any
    expires: float | datetime | None
    from_config: Any
    ignore_result: bool
    max_retries: int | None
    priority: int | None
    queue: Any
    rate_limit: str | float | None
    reject_on_worker_lost: bool | None
    request: Any
    request_stack: Any
    resultrepr_maxsize: int
    retry_backoff: float
    retry_backoff_max: float
    retry_jitter: bool
    retry_kwargs: dict[str, Any]
    retry_on_worker_lost: bool | None
    routing_key: str | None
    send_events: bool
    serializer: str
    soft_time_limit: float | None
    store_eager_result: bool
    store_errors_even_if_ignored: bool
    throws: tuple[type[BaseException], ...]
    time_limit: float | None
    track_started: bool
    trail: bool
    typing: bool
