"""The life of a write, as one table.

An object is stored by whoever lets go of its draft last, by the clock thread once the draft is owed, or for a dead
process by the next one that comes across its record. Nothing else stores one: not a fork, and not a call about
another name.
"""

from __future__ import annotations

from enum import Enum


class State(str, Enum):
    OPEN = "open"
    """Being written. The bucket is owed nothing yet."""
    OWED = "owed"
    """Flushed, synced or committed. From then on nothing is rolled back."""
    LEFT_OPEN = "left open"
    """Its process has exited with a status that only the parent knows."""
    SUPERSEDED = "superseded"
    """A later write to its name has been stored."""
    ENDED = "ended"
    """Stored for the last time, removed, set aside or kept."""


class Event(Enum):
    FLUSH = "flushed as text, synced or committed"
    TICK = "the clock, or a caller that needs the bucket up to date"
    CLOSE = "closed"
    DROP = "dropped, or still open at a clean exit"
    EXIT_UNSEEN = "still open at an exit whose status only the parent will see"
    CUT = "cut short"
    SUPERSEDE = "a later write to its name was stored"
    REMOVE = "its name was removed, or renamed over"


class Action(Enum):
    NOTHING = "nothing"
    STORE = "store"
    SALVAGE = "store it if it is text under a new name, and otherwise set it aside"
    SET_ASIDE = "set aside what the bucket lacks"


_S, _E, _A = State, Event, Action

_TABLE = {
    (_S.OPEN, _E.FLUSH): (_A.NOTHING, _S.OWED),
    (_S.OPEN, _E.CLOSE): (_A.STORE, _S.OWED),
    (_S.OPEN, _E.DROP): (_A.STORE, _S.OWED),
    (_S.OPEN, _E.EXIT_UNSEEN): (_A.NOTHING, _S.LEFT_OPEN),
    (_S.OPEN, _E.CUT): (_A.SALVAGE, _S.ENDED),
    (_S.OPEN, _E.SUPERSEDE): (_A.NOTHING, _S.SUPERSEDED),
    (_S.OWED, _E.TICK): (_A.STORE, _S.OWED),
    (_S.OWED, _E.CLOSE): (_A.STORE, _S.OWED),
    (_S.OWED, _E.DROP): (_A.STORE, _S.OWED),
    (_S.OWED, _E.EXIT_UNSEEN): (_A.STORE, _S.OWED),
    (_S.OWED, _E.CUT): (_A.STORE, _S.OWED),
    (_S.OWED, _E.SUPERSEDE): (_A.NOTHING, _S.SUPERSEDED),
    (_S.LEFT_OPEN, _E.CLOSE): (_A.STORE, _S.OWED),
    (_S.LEFT_OPEN, _E.DROP): (_A.STORE, _S.OWED),
    (_S.LEFT_OPEN, _E.CUT): (_A.SALVAGE, _S.ENDED),
    (_S.LEFT_OPEN, _E.SUPERSEDE): (_A.NOTHING, _S.SUPERSEDED),
    (_S.SUPERSEDED, _E.CLOSE): (_A.STORE, _S.OWED),
    (_S.SUPERSEDED, _E.DROP): (_A.SET_ASIDE, _S.ENDED),
    (_S.SUPERSEDED, _E.EXIT_UNSEEN): (_A.SET_ASIDE, _S.ENDED),
    (_S.SUPERSEDED, _E.CUT): (_A.SET_ASIDE, _S.ENDED),
    **{(state, _E.REMOVE): (_A.NOTHING, _S.ENDED) for state in State},
}


def step(state: State, event: Event) -> tuple[Action, State]:
    """What to do, and the state that follows. A pair that the table lacks changes nothing."""
    return _TABLE.get((state, event), (Action.NOTHING, state))
