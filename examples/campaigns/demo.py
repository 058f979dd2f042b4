"""Force four accidents on real workers: once on stock Celery, and once with the safeguards."""

import argparse
import signal
import sys

from accidents.runner import ALL_SAFEGUARDS, Outcome, play

ACCIDENTS = {
    "early_scheduler": 'The scheduler starts before the start commits, reads "stopped", and quits.',
    "late_clean_up": "A stop's clean-up runs after the next start, and kills the new sends.",
    "old_workers": "New code enqueues a task while only old workers are up.",
    "killed_worker": "A worker is killed in the middle of a campaign, and of a send.",
}
VARIANTS = {"stock Celery": (), "safeguards": ALL_SAFEGUARDS}
ROW = "{:<17} {:<14} {:>5} {:>5} {:>11}"


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    outcomes: dict[tuple[str, str], Outcome] = {}
    for number, (scene, story) in enumerate(ACCIDENTS.items(), 1):
        print(f"[{number}/{len(ACCIDENTS)}] {story}")
        for variant, safeguards in VARIANTS.items():
            print(f"      {variant} ... ", end="", flush=True)
            outcome = outcomes[scene, variant] = play(scene, safeguards)
            print(f"{outcome.sent} of {outcome.sent + outcome.lost} messages sent")

    print("\n" + ROW.format("Accident", "Run", "Sent", "Lost", "Sent twice"))
    for (scene, variant), outcome in outcomes.items():
        print(ROW.format(scene.replace("_", " ", 1).replace("_", "-"), variant, *outcome))

    guarded = [outcomes[scene, "safeguards"] for scene in ACCIDENTS]
    if any(outcome.lost or outcome.twice for outcome in guarded):
        print("\nFAILED: a run with the safeguards lost or repeated a message.")
        return 1
    print("\nWith the safeguards, every message was sent exactly once.")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")
