"""Amazon SQS: telling a service that is away from a message that it will not take."""

from contextlib import suppress
from itertools import islice

from botocore.exceptions import ClientError, ParamValidationError  # type: ignore[import-untyped]

from celery_safeguards.relay.transport import Transport


class SQSTransport(Transport):
    def is_outage(self, error: Exception) -> bool:
        if isinstance(error, ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return bool(status >= 500 or "Throttl" in str(error))
        # kombu counts a bad property as a lost connection, and it would be retried for ever.
        return not isinstance(error, ParamValidationError) and super().is_outage(error)

    def probe(self) -> bool:
        # With predefined queues, opening a channel asks SQS nothing.
        for name, queue in islice(self.channel.predefined_queues.items(), 1):
            with suppress(ClientError):
                self.channel.sqs(queue=name).get_queue_attributes(QueueUrl=queue["url"])
        return False
