"""The reasons that workers record, explained for a newcomer, and what mends each."""

#: Terms that the logs have too, so they stay, with their meaning beside them.
_MEANINGS = {
    "its name is not registered": "the worker's code has no task of that name",
    "it has no stamp": "its time of creation is not known",
}
#: By a part of the reason. The first that matches counts.
_REMEDIES = {
    "may have been sent already": "Find out whether it ran. Replay it if not, or else discard it.",
    "may have run": "Find out whether it ran. Replay it if not, or else discard it.",
    "its chord may still wait": "Replay it if the chord's body has not run, or else discard it.",
    "its name is not registered": (
        "Deploy a worker that has this task, or list its name in RENAMED, and replay it. "
        "If the task is gone for good, discard it."
    ),
    "its arguments do not fit": (
        "Deploy a worker whose function accepts these arguments, and replay it."
    ),
    "cannot be decoded": "Deploy a worker that has its serializer and its classes, and replay it.",
    "is not accepted": "Add its serializer to the workers' accept_content, and replay it.",
    "could not be sent": "Fix what the broker refused it for, and replay it.",
    "could not be read": "Discard it, and call the task again.",
    "MAX_RESTARTS": "Fix what kills its process, such as a lack of memory, and replay it.",
    "its outcome is unknown": "Find out how far it got, and then replay or discard it.",
    "gone from its queue": "Replay it, unless the queue was purged on purpose.",
    "time limit": "Make it quicker or raise its limit, and replay it.",
    "it raised": "Fix what made it raise, and replay it.",
}


def explained(reason: str) -> str:
    """A clause that stands alone."""
    for term, meaning in _MEANINGS.items():
        reason = reason.replace(term, f"{term} ({meaning})")
    return f"it {reason}" if reason.startswith("could") else reason


def remedy(reason: str) -> str:
    """For a task that has failed or errored."""
    found = (text for part, text in _REMEDIES.items() if part in reason)
    return next(found, "Fix the cause, and replay it.")
