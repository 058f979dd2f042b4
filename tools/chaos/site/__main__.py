"""A producer: `python -m tools.chaos.site {steady,rounds} NUMBER`."""

import os
import random
import sys

import django

django.setup()

from tools.chaos.site import load  # noqa: E402

kind, number = sys.argv[1:]
random.seed(os.environ["CHAOS_SEED"])
if kind == "rounds":
    load.rounds(int(number))
else:
    load.steady(float(number))
