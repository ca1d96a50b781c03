import time
import weakref

from gateway.session import tapes
from gateway.session.tape import Tape


def tape_of(megabytes):
    tape = Tape()
    tape.size = megabytes << 20
    return tape


def test_the_tape_that_has_gone_longest_without_growing_makes_room():
    kept = tapes.Tapes()
    for uid in ("a", "b", "c", "a", "d"):
        kept.keep(uid, tape_of(20))

    assert [uid for uid in "abcd" if kept.get(uid)] == ["a", "c", "d"]


def test_a_tape_larger_than_all_the_room_is_still_kept():
    kept = tapes.Tapes()
    kept.keep("small", tape_of(1))
    kept.keep("huge", tape_of(500))

    assert kept.get("small")
    assert kept.get("huge")


def test_a_tape_that_has_stopped_growing_leaves_memory(monkeypatch):
    kept, idle = tapes.Tapes(), Tape()
    kept.keep("idle", idle)
    alive = weakref.ref(idle)
    del idle
    later = time.monotonic() + 121
    monkeypatch.setattr(tapes, "monotonic", lambda: later)

    assert kept.get("idle") is None
    kept.keep("other", Tape())
    assert alive() is None
