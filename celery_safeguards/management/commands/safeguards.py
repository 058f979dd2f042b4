import os
import sys
from argparse import SUPPRESS, Namespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from celery_safeguards.management import looking, mending, prune, relay, status
from celery_safeguards.management.terminal import LONGEST_LINE, Terminal
from celery_safeguards.operations.places import Refusal, refusing_without_database
from celery_safeguards.utils.text import printable

SUBCOMMANDS = {
    "status": (status.add_status, status.status),
    "list": (looking.add_list, looking.list_),
    "show": (looking.add_show, looking.show),
    "replay": (mending.add_replay, mending.replay),
    "discard": (mending.add_discard, mending.discard),
    "revoke": (mending.add_revoke, mending.revoke),
    "relay": (relay.add_relay, relay.relay),
    "prune": (prune.add_prune, prune.prune),
}
# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


class Command(BaseCommand):
    help = "See and mend the tasks that celery_safeguards keeps."
    # A mistake elsewhere in the project must not take this tool from whoever is on call.
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        subparsers = parser.add_subparsers(dest="subcommand", required=True, title="subcommands")
        for name, (add_arguments, run) in SUBCOMMANDS.items():
            subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
            add_arguments(subparser)
            # Django's own options, which people put at the end of the line.
            hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
            subparser.add_argument("-v", "--verbosity", type=int, **hidden)
            for option in ("--settings", "--pythonpath"):
                subparser.add_argument(option, **hidden)
            for flag in ("--no-color", "--force-color", "--traceback"):
                subparser.add_argument(flag, action="store_true", **hidden)

    def handle(self, *args: Any, **options: Any) -> None:
        run = SUBCOMMANDS[options["subcommand"]][1]
        try:
            try:
                with refusing_without_database():
                    run(Terminal(self, options["verbosity"]), Namespace(**options))
            finally:
                self.stdout.flush()
        except (CommandError, ImproperlyConfigured, Refusal) as error:
            raise CommandError(printable(str(error), LONGEST_LINE)) from error
        except KeyboardInterrupt:
            raise CommandError("Interrupted.", returncode=INTERRUPTED) from None
        except BrokenPipeError:
            # Or Python would complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(PIPE_CLOSED)
