"""Notices an attempt that saves checkpoints where an earlier attempt of its job did, without having read any."""

from __future__ import annotations

import contextlib

from mlshim._core import identity, model_files
from mlshim._core.activity import Event
from mlshim._reports import figures
from mlshim._reports.report import Report
from mlshim._watch import silent

_SECONDS = 3.0
_MOST_ATTEMPTS = 5
_MOST_NAMES = 10_000


class Restarts:
    """For the chief alone: other ranks may be sent the state that it has read."""

    def __init__(self, own: figures.Figures) -> None:
        self._own = own
        self._earlier: set[str] | None = None
        self._saved: set[str] = set()
        self._read_in: set[str] = set()

    def see(self, event: Event) -> None:
        if event.kind == "checkpoint" and len(self._saved) < _MOST_NAMES:
            self._saved.add(event.subject)
        elif event.kind == "read" and event.subject not in self._saved and len(self._read_in) < _MOST_NAMES:
            self._read_in.add(model_files.place(event.subject))

    @property
    def has_resumed(self) -> bool:
        places = tuple(f"{place}/" for place in self._earlier or ())
        return any(f"{read}/".startswith(places) for read in self._read_in)

    def judge(self) -> Report | None:
        if not self._own.places:
            return None
        if self._earlier is None:
            self._earlier = self._earlier_places()
        place = next((each for each in self._own.places if each in self._earlier), None)
        if place is None or self.has_resumed:
            return None
        return silent.restart_from_zero(place)

    def _earlier_places(self) -> set[str]:
        from mlshim._storage import own

        folder, (stem, attempt) = identity.own_dir(), identity.current().name.split(".")
        places: set[str] = set()
        with contextlib.suppress(OSError, ValueError):
            names = own.names(folder, f"{stem}.", _SECONDS) if folder else []
            earlier = sorted(name for name in names if name.endswith(figures.SUFFIX) and name.split(".")[1] != attempt)
            for name in earlier[-_MOST_ATTEMPTS:]:
                record = figures.from_json(own.get(f"{folder}/{name}", _SECONDS))
                # Another command that came to its end was an earlier stage of a script, such as another fold.
                if record.job == self._own.job and (record.ended != "exit" or record.command == self._own.command):
                    places.update(record.places)
        return places
