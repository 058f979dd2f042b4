from celery_safeguards import safe_task
from tests.project.probes import record

_has_raised = set()


@safe_task(name="shop.greet", scope="customer:{customer}")
def greet(customer, text):
    record("greeted", text)


@safe_task(name="shop.order", scope="customer:{customer}")
def order(customer, cards):
    return [charge.delay(customer, card).id for card in cards]


@safe_task(name="shop.charge", scope="customer:{customer}")
def charge(customer, card):
    if card not in _has_raised:
        _has_raised.add(card)
        raise ValueError(f"card {card} was refused")
    record("charged", card)
