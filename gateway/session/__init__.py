"""Sessions: who may call what, and what was said.

A `Session` is a `SessionRecord` of settings and a tape of `Entry`s, which a `Store` keeps in a `layout`. A `Tape` is
those entries read into a tree. `history` finds where a request's messages belong in it, and a `Draft` adds to it from
there. A turn's cost follows its window: `values` keeps what is large apart from the tape, `bookmarks` mark where the
recent part of a long tape begins, a `Reader` reads only what is asked for, and `Tapes` keeps that for the next turn.
"""

from gateway.session.manager import SessionManager
from gateway.session.records import Entry, SessionRecord, SessionSpec
from gateway.session.session import Session

__all__ = ["Entry", "Session", "SessionManager", "SessionRecord", "SessionSpec"]
