"""Reads a log in the forms that people get it in, into lines that run from the oldest to the newest.

Each form is read as a stream, and only the newest lines are kept, so memory does not grow with the file.
"""

from __future__ import annotations

import contextlib
import csv
import heapq
import io
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import IO, Any, NamedTuple

from mlshim._core.text import printable

MOST_BYTES = 256 * 2**20
_LONGEST_ENTRY = 2**20  # Cloud Logging's own limit is a quarter of this.
_MOST_DEPTH = 50
_MOST_DAMAGED = 100
_MOST_ENTRIES = 500_000
_KEPT_CHARACTERS = 8 * 2**20
_KEPT_LINES = 100_000

# An entry's fields, as the console's CSV names its columns. The first that is there holds the text.
_TEXTS = ("textPayload", "jsonPayload.message", "protoPayload.status.message")
_TASK = "resource.labels.task_name"
_FIELD = "(?:textPayload|jsonPayload|protoPayload|insertId)"
_JSON_START = re.compile(r'\s*(?=\S)(?:\{\s*"entries":\s*(?=\S))?\[?(?=\s*\{\s*")')
_JSON_GAP = re.compile(r"[\s,\]\[`]*")
_JSON_NEXT = re.compile(r"\n {0,4}\{")
_CSV_HEADER = re.compile(r'(?i)(?:([,;\t])|^)[ "]{0,3}(?:text.?Payload|json.?Payload.message)[ "]{0,3}(?:([,;\t])|$)')
_PREFACE = re.compile(r"(?:.{0,500}\n){1,5}?(?=\[\n|\[\{)")  # A warning of gcloud's, say, or a Markdown fence.
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.\d{1,9})? ?(?:([+-]\d\d):?(\d\d))?")
# What `gcloud ai custom-jobs stream-logs` puts before each line.
_STREAMED = re.compile(r"[A-Z]{4,9}\s{1,8}(\d{4}-\d\d-\d\d [\d:]{8} [+-]\d{4})\s{1,8}([\w-]{1,63})(?:\t{1,2}| |$)")
_ODD_SPACE = re.compile(r"[^\S\n\t ]")


class Line(NamedTuple):
    time: float
    """0 where the log does not say."""
    task: str
    text: str


class Log(NamedTuple):
    lines: list[Line]
    damaged: int = 0
    """How many entries could not be read."""


def plain(text: str) -> str:
    """As it looked on the page or the terminal that it was copied from."""
    text = printable(text.replace("\r\n", "\n").replace("\r", "\n"))
    return text if text.isascii() else re.sub("[\u200b\ufeff]", "", _ODD_SPACE.sub(" ", text))


def of_text(text: str) -> Log:
    lines, time, task = [], 0.0, ""
    for line in plain(text[-_KEPT_CHARACTERS:]).rsplit("\n", _KEPT_LINES)[-_KEPT_LINES:]:
        if prefix := _STREAMED.match(line):
            time, task, line = _seconds(prefix[1]), prefix[2], line[prefix.end() :]
        lines.append(Line(time, task, line))
    return Log(lines[::-1] if _is_backwards(lines) else lines)


def of_entries(entries: Iterable[Mapping[str, Any] | None]) -> Log:
    """Entries are nested as in the REST API, or flat as in a CSV. None stands for one that is damaged."""
    kept: list[tuple[float, int, Line]] = []
    size = damaged = 0
    for position, entry in enumerate(entries):
        if position >= _MOST_ENTRIES:
            raise ValueError(f"it has over {_MOST_ENTRIES:,} entries: filter it by task or by time")
        if entry is None:
            if (damaged := damaged + 1) > _MOST_DAMAGED:
                raise ValueError(f"over {_MOST_DAMAGED} of its entries are damaged: download it again")
        elif text := next(filter(None, (_field(entry, name) for name in _TEXTS)), None):
            line = Line(_seconds(_field(entry, "timestamp")), _field(entry, _TASK)[:100], text)
            heapq.heappush(kept, (line.time, position, line))
            size += len(text)
            while size > _KEPT_CHARACTERS or len(kept) > _KEPT_LINES:
                size -= len(heapq.heappop(kept)[2].text)
    lines = [line for *_, line in sorted(kept, key=lambda each: each[1])]
    # The lines of a traceback may share a time, and then only the file's own direction orders them.
    if lines and (lines[0].time > lines[-1].time or (lines[0].time == lines[-1].time and _is_backwards(lines))):
        lines.reverse()
    lines.sort(key=lambda line: line.time)
    return Log([Line(line.time, plain(line.task), plain(line.text).removesuffix("\n")) for line in lines], damaged)


def of_file(file: IO[bytes]) -> Log:
    """Raises ValueError for a file that is past a limit, or cannot be a log."""
    stream = io.TextIOWrapper(io.BufferedReader(_Bounded(file)), encoding="utf-8-sig", errors="replace")
    head = stream.read(2**16) + stream.readline(_LONGEST_ENTRY)
    if head.startswith("\ufffd\ufffd") and "\0" in head[:4]:
        raise ValueError("it is UTF-16, as PowerShell's `>` writes: save it as UTF-8")
    if head.startswith(("\x1f\ufffd\x08", "PK\x03\x04")):
        raise ValueError("it is compressed: unpack it first")
    if (preface := _PREFACE.match(head)) and _is_json(head[preface.end() :]) and not _is_json(head):
        head = head[preface.end() :]
    blocks = itertools.chain([head], iter(lambda: stream.read(_LONGEST_ENTRY), ""))
    lines = itertools.chain(io.StringIO(head), iter(lambda: stream.readline(_LONGEST_ENTRY), ""))
    if _is_json(head):
        return of_entries(_json_entries(blocks))
    if re.match(r"\s*(?:---\s|\w+:\s)", head) and re.search(f"^{_FIELD}:", head, re.MULTILINE):
        return of_entries(_yaml_entries(lines))
    for skipped, line in enumerate(head.split("\n", 5)[:5]):  # A spreadsheet may have put a title above the header.
        if header := _CSV_HEADER.search(line):
            return of_entries(_csv_entries(itertools.islice(lines, skipped, None), header[1] or header[2] or ","))
    return of_text("".join(deque(blocks, maxlen=_KEPT_CHARACTERS // _LONGEST_ENTRY + 1)))


def _is_json(head: str) -> bool:
    return bool(_JSON_START.match(head) and re.search(f'"{_FIELD}" ?:', head))


class _Bounded(io.RawIOBase):
    """A pipe or a device has no size to ask for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, MOST_BYTES
        with contextlib.suppress(OSError):
            start = file.tell()
            size = file.seek(0, io.SEEK_END)
            file.seek(start)
            self._check(MOST_BYTES - size)

    def _check(self, left: int) -> None:
        if left < 0:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MiB: give its end, or filter it by task or by time")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        self._left -= len(data)
        self._check(self._left)
        buffer[: len(data)] = data
        return len(data)


def _field(entry: Any, name: str) -> str:
    for key in [name] if name in entry else name.split("."):
        entry = entry.get(key) if isinstance(entry, Mapping) else None
    return entry if isinstance(entry, str) else ""


def _seconds(text: str) -> float:
    if found := _TIME.search(text[:50]):
        with contextlib.suppress(ValueError):
            whole = datetime.fromisoformat(f"{found[1]}T{found[2]}{found[4] or '+00'}:{found[5] or '00'}")
            return max(whole.timestamp() + float(found[3] or 0), 0.0)
    return 0.0


def _is_backwards(lines: list[Line]) -> bool:
    """As from `gcloud logging read --format='value(textPayload)'`, which gives no times."""
    starts = [at for at in range(1, len(lines)) if lines[at].text.rstrip().endswith("(most recent call last):")]

    def frames_at(offset: int) -> int:
        return sum('File "' in line.text for at in starts for line in lines[at + offset : at + offset + 1])

    return frames_at(-1) > frames_at(1)


def _json_entries(blocks: Iterator[str]) -> Iterator[dict[str, Any] | None]:
    """An array, or one object after another."""
    text, decoder = next(blocks), json.JSONDecoder()
    at = start.end() if (start := _JSON_START.match(text)) else 0
    while True:
        while len(text) - at < _LONGEST_ENTRY and (block := next(blocks, "")):
            text, at = text[at:] + block, 0
        if (gap := _JSON_GAP.match(text, at)) and gap.end() > at:
            at = gap.end()
            continue
        if at == len(text) or (text.startswith(("}", '"nextPageToken"'), at) and len(text) - at < 4096):
            return
        try:
            entry, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            entry, at = None, following.start() if (following := _JSON_NEXT.search(text, at)) else len(text)
        yield entry if isinstance(entry, dict) else None


def _csv_entries(lines: Iterable[str], delimiter: str) -> Iterator[dict[str, str] | None]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ENTRY))
    rows = csv.reader(
        (line.replace("\0", "") for line in _short_rows(lines)), delimiter=delimiter, skipinitialspace=True
    )
    known = {_letters(name): name for name in (*_TEXTS, _TASK, "timestamp")}
    names: list[str] = []
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            yield None
        else:
            if names:
                yield dict(zip(names, row, strict=False))
            else:
                names = [known.get(_letters(name), "") for name in row]


def _letters(name: str) -> str:
    """A column's name, however a spreadsheet's user has spelled it."""
    return re.sub("[^a-z]", "", name.lower())


def _short_rows(lines: Iterable[str]) -> Iterator[str]:
    """The csv module bounds a field, but not the number of fields in a row that goes on for many lines."""
    size, is_quoted = 0, False
    for line in lines:
        is_quoted ^= line.count('"') % 2 == 1
        if (size := size + len(line) if is_quoted else 0) > 2 * _LONGEST_ENTRY:
            raise ValueError(f"one of its rows is over {_LONGEST_ENTRY >> 20} MiB, which no log entry is")
        yield line


def _yaml_entries(lines: Iterable[str]) -> Iterator[dict[str, str] | None]:
    try:
        import yaml
    except ImportError:
        raise ValueError("reading YAML needs PyYAML: install it, or give gcloud `--format=json`") from None
    document = io.StringIO()
    for line in itertools.chain(lines, ["---"]):
        if line.rstrip() != "---":
            if document.tell() <= _LONGEST_ENTRY:
                document.write(line)
            continue
        text, document = document.getvalue(), io.StringIO()
        try:
            yield None if len(text) > _LONGEST_ENTRY else _flat(yaml, printable(text))
        except (yaml.YAMLError, ValueError, OverflowError):
            yield None


def _flat(yaml: Any, text: str) -> dict[str, str] | None:
    """From the parser's events, so that no alias is expanded and no nesting is followed."""
    fields: dict[str, str] = {}
    keys: list[str | None] = []  # For each open collection, the key whose value is being read. A list's is "-".
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            keys.append("-" if isinstance(event, yaml.SequenceStartEvent) else None)
            if len(keys) > _MOST_DEPTH:
                return None
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            keys.pop()
        elif isinstance(event, yaml.ScalarEvent) and keys:
            if keys[-1] is None:
                keys[-1] = event.value[:100]
                continue
            if len(keys) <= 3:
                fields[".".join(map(str, keys))] = event.value
        if keys and keys[-1] != "-":
            keys[-1] = None
    return fields
