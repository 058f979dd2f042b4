from jaiminho.models import Event
from jaiminho.relayer import EventRelayer
from jaiminho.send import save_to_outbox

from tools.benchmarks.project.tasks import plain


def publish(*args: object) -> None:
    plain.delay(*args)


# Not as a decorator: dill would then store the function's code in each row, which is slower.
SENDERS = {"task": save_to_outbox(publish)}


def waiting() -> int:
    return Event.objects.filter(sent_at=None).count()


def relay(count: int) -> None:
    EventRelayer().relay()
