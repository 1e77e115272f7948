"""The record of figures that each trainer stores as it runs, and its stored form. Its size does not grow with time."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlshim._core import model_files
from mlshim._core.secrets import redact

VERSION = 1
SUFFIX = ".figures.json"
MOST_BYTES = 2**18
_MOST_SAMPLES = 120
_MOST_CHECKPOINTS = 60
_MOST_PLACES = 20
_ONE_SAVE = 5.0  # Files that reach one folder this close together are one checkpoint.
_LATEST = 2**33  # Of Unix times.


class Sample(NamedTuple):
    """The `seconds` that ended at `time`."""

    time: float
    seconds: float
    memory: int
    """The most resident bytes seen in the trainer's own process."""
    gpu: float | None
    """The share of the time in which its GPU was in use."""
    waited: float
    """Seconds of waiting for a bucket."""

    def joined(self, later: Sample) -> Sample:
        seconds = self.seconds + later.seconds
        known = [(each.gpu, each.seconds) for each in (self, later) if each.gpu is not None and each.seconds]
        gpu = sum(use * weight for use, weight in known) / sum(weight for _, weight in known) if known else None
        return Sample(later.time, seconds, max(self.memory, later.memory), gpu, self.waited + later.waited)


class Checkpoint(NamedTuple):
    time: float
    url: str


@dataclass
class Figures:
    started: float
    job: str | None = None
    command: int = 0
    """A checksum of the command line, which itself may hold secrets."""
    ended: str | None = None
    """"exit", "error", "preempted" or "aborted". None while it runs, and after a death that it did not see coming."""
    samples: list[Sample] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """The folders that it saved checkpoints in."""

    @property
    def until(self) -> float:
        return max([self.started, *(each.time for each in self.samples), *(each.time for each in self.checkpoints)])

    def add_sample(self, sample: Sample) -> None:
        """When the list is full, neighbours merge in pairs, and later samples fill up to that length."""
        samples = self.samples
        if len(samples) > 2 and samples[-1].seconds + sample.seconds / 2 < samples[-2].seconds:
            samples[-1] = samples[-1].joined(sample)
            return
        if len(samples) >= _MOST_SAMPLES:
            samples[:] = [one.joined(two) for one, two in zip(samples[::2], samples[1::2], strict=True)]
        samples.append(sample)

    def add_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Returns whether it is the first in its place."""
        saved, place = self.checkpoints, model_files.place(checkpoint.url)
        if saved and checkpoint.time - saved[-1].time < _ONE_SAVE and _are_one_save(saved[-1].url, checkpoint.url):
            saved.pop()
        if len(saved) >= _MOST_CHECKPOINTS:  # The closest two lose one, so what is left is spread evenly.
            del saved[min(range(1, len(saved)), key=lambda at: saved[at].time - saved[at - 1].time)]
        saved.append(checkpoint)
        if is_new := place not in self.places and len(self.places) < _MOST_PLACES:
            self.places.append(place)
        return is_new


def _are_one_save(first: str, second: str) -> bool:
    """The files of one step's folder, or a temporary name and the final one."""
    folder = first.rpartition("/")[0]
    return first.startswith(second) or (second.startswith(f"{folder}/") and folder != model_files.place(first))


def as_json(figures: Figures) -> str:
    def rounded(row: Sample) -> list[float | None]:
        return [value and round(value, 3) for value in row]

    rows = {
        "samples": [rounded(sample) for sample in figures.samples],
        "checkpoints": [[round(time, 3), redact(url)] for time, url in figures.checkpoints],
        "places": [redact(place) for place in figures.places],
    }
    plain = {each.name: getattr(figures, each.name) for each in dataclasses.fields(figures)}
    return json.dumps({"version": VERSION, **plain, **rows}, separators=(",", ":")) + "\n"


def from_json(data: bytes) -> Figures:
    """Raises ValueError for anything but a record of a version that this mlshim knows."""
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is over {MOST_BYTES >> 10} KiB, which no record of figures is")
    try:
        stored: Any = json.loads(data)
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']!r:.20}, which needs another version of mlshim")
        return Figures(
            started=_number(stored["started"], _LATEST),
            job=None if stored["job"] is None else str(stored["job"]),
            command=int(_number(stored["command"], 2**32)),
            ended=None if stored["ended"] is None else str(stored["ended"]),
            samples=[_sample(*row) for row in stored["samples"][:_MOST_SAMPLES]],
            checkpoints=[
                Checkpoint(_number(time, _LATEST), str(url)) for time, url in stored["checkpoints"][:_MOST_CHECKPOINTS]
            ],
            places=[str(place) for place in stored["places"][:_MOST_PLACES]],
        )
    except (KeyError, TypeError, ArithmeticError, RecursionError, json.JSONDecodeError) as exc:
        raise ValueError(f"it is damaged ({type(exc).__name__}: {exc})") from exc


def _sample(time: Any, seconds: Any, memory: Any, gpu: Any, waited: Any) -> Sample:
    use = None if gpu is None else _number(gpu, 1)
    return Sample(
        _number(time, _LATEST), _number(seconds, _LATEST), int(_number(memory, 2**60)), use, _number(waited, _LATEST)
    )


def _number(value: Any, most: float) -> float:
    if not (math.isfinite(value) and 0 <= value <= most):
        raise ArithmeticError(f"{value} is out of range")
    return float(value)


def load(path: str) -> Figures:
    """Raises OSError or ValueError."""
    from mlshim._files.opening import gfile_open

    with gfile_open(path, "rb") as file:
        return from_json(file.read(MOST_BYTES + 1))
