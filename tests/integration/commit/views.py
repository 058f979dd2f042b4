from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from tests.integration.commit import tasks
from tests.project.models import Item


def write(request, outcome):
    tasks.job.delay(outcome)
    Item.objects.create()
    if outcome == "error":
        raise RuntimeError
    return HttpResponse()


def only_send(request):
    tasks.job.delay("nothing written")
    return HttpResponse()


@transaction.non_atomic_requests
async def send_from_async(request):
    tasks.scoped.delay("async view")
    return HttpResponse()


urlpatterns = [
    path("write/<outcome>", write),
    path("only-send", only_send),
    path("async", send_from_async),
]
