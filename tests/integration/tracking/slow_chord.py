"""A gate between a member's stored result and its answer to the chord."""

from celery.backends.redis import RedisBackend

from tests.project.probes import pause_at

answer = RedisBackend.on_chord_part_return


def answer_after_gate(*args, **kwargs):
    pause_at("chord")
    return answer(*args, **kwargs)


RedisBackend.on_chord_part_return = answer_after_gate
