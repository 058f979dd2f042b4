"""The parts of Celery's objects that we use. Celery ships no types of its own."""

from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Protocol, TypeAlias

#: A task's arguments, and the options of a call. Their values are the user's.
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]
Options: TypeAlias = dict[str, Any]
#: A signature as a message carries it.
Step: TypeAlias = Mapping[str, Any]


class Request(Protocol):
    """Celery's `Context`."""

    id: str
    task: str
    #: None if the body could not be read.
    args: Args | None
    kwargs: Kwargs | None
    headers: Mapping[str, Any] | None
    delivery_info: Mapping[str, Any] | None
    hostname: str | None
    retries: int
    is_eager: bool
    called_directly: bool
    ignore_result: bool
    timelimit: Sequence[float | None] | None
    chain: Sequence[Step] | None
    chord: Step | None
    callbacks: Sequence[Step] | None
    errbacks: Sequence[Step] | None
    children: list["Result"]

    def get(self, name: str) -> Any: ...


class WorkerRequest(Protocol):
    """A task in a worker's main process."""

    id: str
    message: Any
    expires: object
    on_reject: Callable[..., object]


class Backend(Hashable, Protocol):
    persistent: bool
    is_async: bool
    expires: float | None
    serializer: str
    content_type: str

    def decode(self, payload: object) -> object: ...

    def get_state(self, task_id: str) -> str: ...

    def get_task_meta(self, task_id: str, cache: bool = ...) -> Mapping[str, Any]: ...

    def store_result(
        self, task_id: str, result: object, state: str, *, request: Request | None = ...
    ) -> object: ...

    def mark_as_revoked(self, task_id: str, reason: str, *, request: Request) -> None: ...

    def mark_as_failure(
        self, task_id: str, exc: Exception, *, request: Request, store_result: bool = ...
    ) -> None: ...

    def on_chord_part_return(self, request: Request, state: str, result: object) -> None: ...

    def chord_error_from_stack(self, callback: object, exc: Exception) -> object: ...

    def on_task_call(self, producer: object, task_id: str) -> object: ...

    def forget(self, task_id: str) -> None: ...


class Result(Protocol):
    """An `AsyncResult` or a `GroupResult`."""

    id: str
    parent: "Result | None"
    backend: Backend


class Task(Protocol):
    name: str
    app: "App"
    backend: Backend
    request: Request
    run: Callable[..., Any]
    typing: bool
    acks_late: bool
    max_retries: int
    ignore_result: bool
    store_errors_even_if_ignored: bool
    time_limit: float | None
    soft_time_limit: float | None

    def on_failure(
        self, exc: Exception, task_id: str, args: object, kwargs: object, einfo: object
    ) -> None: ...

    def signature_from_request(self, **options: object) -> Any: ...


class Dispatcher(Protocol):
    """Of Celery's monitoring events."""

    def send(self, event: str, /, **fields: object) -> object: ...


class Workflow(Protocol):
    """A chain, a group or a chord."""

    app: "App"

    def clone(self) -> "Workflow": ...


class App(Protocol):
    main: str | None
    finalized: bool
    fixups: Collection[str]
    tasks: MutableMapping[str, Task]
    steps: Mapping[str, set[object]]
    backend: Backend
    backend_cls: object
    # These hold Celery's and kombu's own objects, which are passed on or used in one place.
    conf: Any
    amqp: Any
    control: Any
    events: Any
    loader: Any
    pool: Any
    timezone: Any

    def connection_for_read(self, **options: object) -> Any: ...

    def connection_for_write(self, **options: object) -> Any: ...

    def gen_task_name(self, name: str, module: str) -> str: ...

    def signature(self, fields: object) -> object: ...

    def set_current(self) -> None: ...

    def __hash__(self) -> int: ...


class Consumer(Protocol):
    """A worker's `Consumer`."""

    app: App
    hostname: str
    steps: Sequence[object]
    strategies: Mapping[str, object]
    initial_prefetch_count: int
    create_task_handler: Callable[..., Callable[..., object]]
    # kombu's own objects.
    connection: Any
    hub: Any
    loop: Callable[..., object]
    pool: Any
    qos: Any
    task_consumer: Any
    timer: Any
