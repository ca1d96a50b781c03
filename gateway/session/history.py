"""Where a request's messages belong on a tape, whether the client sent only the new ones or the whole transcript."""

from gateway.core.messages import Message, gist
from gateway.session.records import Entry
from gateway.session.tape import Tape


def can_place(tape: Tape, sent: list[Message], *, replace: bool = False, after: int | None = None) -> bool:
    """Whether enough of the tape has been read. From a bookmark on, it serves a request that goes on from its end."""
    if tape.is_whole:
        return True
    if replace or (after and after < tape.seen[0].id):
        return False
    replied = max((index + 1 for index, message in enumerate(sent) if message["role"] == "assistant"), default=0)
    start = tape.answered - replied
    return start >= 0 and _run(tape.seen, start, [gist(message) for message in sent[:replied]]) == replied


def place(tape: Tape, sent: list[Message], *, replace: bool = False) -> tuple[Entry | None, list[Message]]:
    """The entry that the request goes on from, and those of its messages that are new. `sent` has no system message."""
    replies = [index for index, message in enumerate(sent) if message["role"] == "assistant"]
    if not (replies or replace):
        return place_at_end(tape, sent)

    gists = list(map(gist, sent))
    seen = tape.seen
    answered = tape.answered
    if replace:
        start = 0
    else:
        start = answered - replies[-1] - 1  # where it would begin if its last reply is the tape's latest
        if start < 0 or _run(seen, start, gists) <= replies[-1]:
            start = _best_start(seen, gists, fallback=max(answered - 1, 0) if replies == [0] else 0)

    matched = _run(seen, start, gists)
    if start + matched == len(seen):
        return tape.head, sent[matched:]  # the head, so that the hidden steps of an unfinished turn stay
    parent = seen[start + matched - 1] if start + matched else None
    while matched < len(sent) and (earlier := tape.follower(parent, gists[matched])):  # back to an old branch
        parent = earlier
        matched += 1
    return parent, sent[matched:]


def place_at_end(tape: Tape, sent: list[Message]) -> tuple[Entry | None, list[Message]]:
    """The same, for a request that holds only new messages. One that repeats a turn which failed goes on with that."""
    if tape.answered == len(tape.seen):
        return tape.head, sent
    return tape.head, sent[_repeated(tape, list(map(gist, sent))) :]


def place_on_path(tape: Tape, last: Entry | None, sent: list[Message]) -> tuple[Entry | None, list[Message]]:
    """The same, for a whole transcript whose ids name its branch. It goes on from as much of that as it still holds."""
    seen = [entry for entry in tape.path_to(last) if entry.seen]
    matched = _run(seen, 0, [gist(message) for message in sent[: len(seen)]])
    return seen[matched - 1] if matched else None, sent[matched:]


def _run(seen: list[Entry], start: int, gists: list[str]) -> int:
    """How many of the request's messages match, when its first is laid at `start`."""
    limit = min(len(gists), len(seen) - start)
    return next((offset for offset in range(limit) if seen[start + offset].gist != gists[offset]), limit)


def _best_start(seen: list[Entry], gists: list[str], fallback: int) -> int:
    """The longest match. Among equals, the very beginning, as for a whole transcript; then the latest."""
    runs = _runs(seen, gists)
    longest = max(runs, default=0)
    if not longest:
        return fallback
    return 0 if runs[0] == longest else len(runs) - 1 - runs[::-1].index(longest)


def _repeated(tape: Tape, gists: list[str]) -> int:
    """How many of the request's first messages repeat the tape's last unanswered ones."""
    unanswered = tape.seen[max(tape.answered, len(tape.seen) - len(gists)) :]
    return next((run for start, run in enumerate(_runs(unanswered, gists)) if start + run == len(unanswered)), 0)


def _runs(seen: list[Entry], gists: list[str]) -> list[int]:
    """`_run` for every start. This is the Z algorithm, which stays linear however often the messages repeat."""
    items = [*gists, object(), *(entry.gist for entry in seen)]
    runs = [0] * len(items)
    left = right = 0  # of the match that reaches furthest so far
    for start in range(1, len(items)):
        run = min(right - start, runs[start - left]) if start < right else 0
        while start + run < len(items) and items[run] == items[start + run]:
            run += 1
        runs[start] = run
        if start + run > right:
            left = start
            right = start + run
    return runs[len(gists) + 1 :]
