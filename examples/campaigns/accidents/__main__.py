"""Play one scene in this process, and print its outcome. `accidents.runner` starts it."""

import json
import sys

import django
from django.core.management import call_command

from mysite import app

django.setup()

from accidents import scenes, witness  # noqa: E402

call_command("migrate", verbosity=0)
with app.connection_for_write() as connection:  # Or processes race to create the broker's tables.
    for queue in ("celery", "fast", "slow"):
        app.amqp.queues[queue].declare(channel=connection.default_channel)

getattr(scenes, sys.argv[1])()

mail = witness.mail_by_address()
counts = [mail[address] for address in scenes.ADDRESSES]
lost, twice = counts.count(0), sum(count > 1 for count in counts)
print(json.dumps({"sent": len(counts) - lost, "lost": lost, "twice": twice}))
