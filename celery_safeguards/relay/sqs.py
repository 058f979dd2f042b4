"""Amazon SQS: telling a service that is away from a message that it will not take."""

from contextlib import suppress
from itertools import islice
from typing import Any

from botocore.exceptions import ClientError, ParamValidationError  # type: ignore[import-untyped]
from kombu import Connection

from celery_safeguards.relay.transport import Link


class SQSLink(Link):
    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        given = template.transport_options.get("client-config", {})
        quick = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},
        }
        return {"client-config": {**given, **quick}}

    def open(self) -> None:
        super().open()
        # Older releases of kombu share these clients, and so their time-outs, between all channels.
        vars(self.channel)["_predefined_queue_clients"] = {}

    def ends_link(self, error: Exception) -> bool:
        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return bool(status >= 500 or "Throttl" in str(error))
        # kombu counts a bad property as a lost connection, and it would be retried for ever.
        return not isinstance(error, ParamValidationError) and super().ends_link(error)

    def probe(self, patience: float) -> bool:
        # With predefined queues, opening a channel asks SQS nothing.
        for name, queue in islice(self.channel.predefined_queues.items(), 1):
            with suppress(ClientError):
                self.channel.sqs(queue=name).get_queue_attributes(QueueUrl=queue["url"])
        return False
