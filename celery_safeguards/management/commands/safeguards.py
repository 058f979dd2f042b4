import os
import sys
from argparse import SUPPRESS, Namespace
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from celery_safeguards.management import actions, messages, prune, relay, scopes, signatures, status
from celery_safeguards.management.terminal import MAX_LINE_LENGTH, Terminal
from celery_safeguards.operations.storage import OperationError, reporting_database_errors
from celery_safeguards.utils.text import readable_stored

#: Each with a function that adds its options, and one that runs it, whose docstring is the help.
SUBCOMMANDS = {
    "status": (status.add_status, status.status),
    "list": (messages.add_list, messages.list_),
    "show": (messages.add_show, messages.show),
    "replay": (actions.add_replay, actions.replay),
    "discard": (actions.add_discard, actions.discard),
    "adopt": (actions.add_adopt, actions.adopt),
    "pause": (scopes.add_scopes, scopes.pause),
    "resume": (scopes.add_scopes, scopes.resume),
    "revoke": (scopes.add_revoke, scopes.revoke),
    "unrevoke": (scopes.add_scopes, scopes.unrevoke),
    "relay": (relay.add_relay, relay.relay),
    "prune": (prune.add_prune, prune.prune),
    "signatures": (signatures.add_signatures, signatures.signatures),
}
# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


class Command(BaseCommand):
    help = "See and fix the tasks that celery_safeguards keeps."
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
                with reporting_database_errors():
                    run(Terminal(self, options["verbosity"]), Namespace(**options))
            finally:
                self.stdout.flush()
        except (CommandError, ImproperlyConfigured, OperationError) as error:
            raise CommandError(readable_stored(str(error), MAX_LINE_LENGTH)) from error
        except KeyboardInterrupt:
            raise CommandError("Interrupted.", returncode=INTERRUPTED) from None
        except BrokenPipeError:
            # Or Python would complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(PIPE_CLOSED)
