"""A WSGI application that sends one task as it loads, and one for each request."""

from django.core.wsgi import get_wsgi_application

get_wsgi_application()

from tests.integration.stock import tasks  # noqa: E402

tasks.scoped.delay(-1)


def application(environ, start_response):
    tasks.scoped.delay(int(environ["PATH_INFO"][1:]))
    start_response("200 OK", [])
    return [b"sent"]
