"""A producer: `python -m tools.chaos.site {steady NUMBER, rounds NUMBER, resume}`."""

import os
import random
import sys

import django

django.setup()

from tools.chaos.site import load  # noqa: E402

random.seed(os.environ.get("CHAOS_LIFE"))
match sys.argv[1:]:
    case "rounds", count:
        load.rounds(int(count))
    case "steady", rate:
        load.steady(float(rate))
    case ["resume"]:
        load.resume_all()
