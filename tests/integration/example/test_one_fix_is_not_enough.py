"""A stop, a start that is slow to commit, and a late clean-up, on real workers."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("safeguards", "sent"),
    [(["commit"], 0), (["cutoff"], 0), (["commit", "cutoff"], 20)],
    ids=["commit alone", "cutoff alone", "both"],
)
def test_the_campaign_is_stranded_unless_it_has_both_fixes(example, safeguards, sent):
    outcome = importlib.import_module("accidents.runner").play("both_races", safeguards)

    assert outcome._asdict() == {"sent": sent, "lost": 20 - sent, "twice": 0}
