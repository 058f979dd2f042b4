from celery_safeguards import safe_task
from tests.project.probes import record

CUSTOMER = "customer:{customer}"


@safe_task(name="undo.step", scope=CUSTOMER)
def step(customer, name):
    record("step", name)


@safe_task(name="undo.bill", bind=True, scope=CUSTOMER, max_retries=2)
def bill(self, customer, is_mended):
    """`is_mended` names a file, which stands for the rest of a deploy."""
    try:
        open(is_mended).close()
    except FileNotFoundError as error:
        raise self.retry(exc=error, countdown=0) from None
    record("billed", customer)
