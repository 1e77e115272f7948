"""The one redactor, for all that mlshim prints, stores or sends.

A secret is told by its shape, by the name beside it, or by being a value that was once seen beside such a name: in the
environment, on the command line or in a log field. Every pattern takes time in proportion to the text.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlshim._core import environment

HIDDEN = "[redacted]"

Span = tuple[int, int]

# Names, by their last word. Some always mean a secret. The others are common in training too, as in `label_key` and
# `pad_token`, so the word before them or else the value has to decide.
_SURE = ("password", "passwd", "passphrase", "secret", "apikey", "authtoken", "authorization", "webhook")
_SURE_AFTER = "access account admin api app auth bearer bot client db encryption gh github gitlab hf hub id license"
_SURE_AFTER += " mysql private redis refresh secret session signing slack smtp ssh wandb"
_DOUBTFUL = ("token", "key", "pass", "pwd")
_VAGUE = ("auth", "credential", "credentials", "creds", "cookie", "pat")  # Here only the value decides.
_NEVER_AFTER = "audio backward bos cache class cls end eod eos first forward idempotency image last mask max min next"
_NEVER_AFTER += " pad padding page partition per public second sep single sort special start stop unk video"
_SUFFIX = r"v?\d+|b|base|data|dev|header|hex|json|prod|production|staging|str|string|test|value"
_SWITCHES = ("use", "no", "with", "without", "skip", "ask", "require", "has", "is")

# Values that are no secret, whatever their name.
_BLANK = r"(?i)true|false|none|null|yes|no|on|off|[01]?|[*?.]+|\$\{.*\}|\{\w*\}|%s|\[redacted\].*"
_NUMBER = r"[-+]?(?:\d{1,7}|\d*\.\d+)(?:e[-+]?\d+)?"
_FILE = r"(?:gs://|[A-Z]:\\)?[\w./\\~@ -]+\.(?:json|pem|key|p12|txt|ya?ml|env)"
# Nor are these, under a doubtful name.
_PATH = r"(?:gs://|s3://|[.~]*/(?![A-Za-z0-9/]*[A-Z][A-Za-z0-9/]*$))[\w./@ -]*|[\w./-]+\.[a-z][a-z0-9]{0,7}"
_WORD = r"(?:[a-z]*(?:[A-Z][a-z]+)*|[A-Z]{1,4})(?:\d{1,4}[a-z]?)?"

_QUERY_KEYS = "upload_id|access_token|id_token|token|key|api_key|sig|signature|x-(?:goog|amz)-(?:signature|credential)"
_SCHEMES = "(?:Basic|Bearer|Token|Digest|Negotiate|NTLM|OAuth|Api-?Key|Key|SharedKey|(?:AWS|GOOG)4-[A-Z0-9-]{1,20}) "
# What the lower-case text must hold for the pattern to be worth trying, and the pattern. Its group is the secret.
_SHAPES = (
    ("private key", r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z))"),
    ("?", rf"(?i)\?(?:{_QUERY_KEYS})=([^&\s'\"]+)"),
    ("&", rf"(?i)&(?:{_QUERY_KEYS})=([^&\s'\"]+)"),
    ("bearer ", r"\bBearer ([\w.~+/=-]{8,})"),
    (
        "authorization",
        rf"""(?i)authorization\\?['"]?\s*[:=,]\s*b?\\?['"]?{_SCHEMES}"""
        r"""((?:\w+=(?:"[^"\n]*"|[^\s,'"]+), ?)*(?:\w+="[^"\n]*"(?![,}])|[^\s,'"\\]+))""",
    ),
    ("@", r"""://[^/\s:@]*:([^/\s@]+(?:@[^/\s@'",]+)*)@"""),
    ("@", r"https?://([\w-]{16,})(?::|:x-oauth-basic)?@"),
    ("ya29.", r"\b(ya29\.[\w.-]+)"),
    ("1//", r"\b(1//[\w-]{20,})"),
    ("aiza", r"\b(AIza[\w-]{35})"),
    # The second branch steps over a near miss, which would otherwise be read again from each `eyJ` in it.
    ("eyj", r"\b(?:(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)|eyJ[\w-]*)"),
)
# Every secret's name holds one of these. Looking for them first keeps an ordinary log line cheap.
_NAME_CLUES = re.compile(r"key(?!s\b)|token(?!s\b|iz)|pass(?!e[ds])|secret|auth|cred|pwd|webhook|cookie|_pat\b")
# `name=`, `name: `, `"name": `, `env["name"] = `, `--name ` and `'--name', `.
_NAME = r"""(?<![\w.-])(?:([\w.-]+)((?:\\?['"]\]?)?(?: *=(?!=)|:) *)|(--?[A-Za-z][\w.-]*)(['"], *(?=['"])| +(?!-)))"""
_VALUE = (
    r"""[bfr]?(?:"((?:[^"\\\n]|\\.)*)|'((?:[^'\\\n]|\\.)*))|\\['"]([^\\\n]*)"""
    r"""|((?:[^\s'",&;\\]|[,&;](?![\w.-]{1,64}=|[\s'"-]))+)"""
)
_SOURCE_LINES = r'(?m)^[ |]*File ".*(?:\n +.*)+'
_EXPRESSION = r"(?:args|self|cfg|config|FLAGS|os)\.\w"
_MOST_NOTED = 64

# The patterns are compiled on first use, since every start of a trainer imports this module.
_compiled = functools.cache(re.compile)

# Replaced whole and never changed, so that no lock is needed: signal handlers and forked children log too.
_known: frozenset[str] = frozenset()
_noted: tuple[str, ...] = ()
_variables: dict[str | bytes, str | bytes] = {}
_words: list[str] = []


def redact(text: str) -> str:
    """`text`, with each secret in it replaced by a mark."""
    _look()
    spans = _told_by_context(text)
    for values in (_known, _noted):
        for value in values:
            if value in text:
                spans += _occurrences(value, text)
    if not spans:
        return text
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def is_secret_field(name: str, value: object) -> bool:
    """Whether a field's name makes its value a secret. If so, the value is from now on hidden wherever it stands."""
    global _noted
    if (sure := _certainty(name)) is None or value is None:
        return False
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="replace")
    if not isinstance(value, str | int | float):
        return sure
    if not _is_secret(name, text := str(value)):
        return False
    if len(text) >= 8 and text not in _noted and text not in HIDDEN:
        _noted = (*_noted[1 - _MOST_NOTED :], text)  # Few, since each costs every later record a search.
    return True


def learn(words: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
    """Know the secrets of another process's command line and environment."""
    pairs = [*(variables or {}).items(), *(word.partition("=")[::2] for word in words)]
    pairs += [pair for pair in itertools.pairwise(words) if pair[0][:1] == "-" and pair[1][:2] != "--"]
    found = [value for name, value in pairs if _is_secret(name, value)]
    for text in (*words, *(variables or {}).values()):  # As in a database's URL, or `--env NAME=VALUE`.
        found += [text[start:end] for start, end in _told_by_context(text)]
    remember(spelling for value in found for spelling in _spellings(value))


def known() -> frozenset[str]:
    """The values that are hidden wherever they stand, for `remember` in another process."""
    _look()
    return _known.union(_noted)


def remember(values: Iterable[str]) -> None:
    global _known
    # A shorter one would garble all text, and is still hidden beside its name.
    new = {value for value in values if len(value) >= 4 and value not in HIDDEN}
    _known |= new


def _look() -> None:
    """Learn what has changed, as after `load_dotenv()`. What has been removed since stays a secret."""
    global _variables, _words
    variables = environment.undecoded()
    if variables != _variables or sys.argv != _words:
        raw, words = dict(variables), list(sys.argv)
        changed = {os.fsdecode(name): os.fsdecode(value) for name, value in raw.items() - _variables.items()}
        # A job's variables that came from Secret Manager, whatever their names.
        fetched = (changed.get(name) for name in changed.get("_MLSHIM_HIDDEN", "").split(","))
        remember(spelling for value in fetched if value for spelling in _spellings(value))
        learn(_without_secrets_names([str(word) for word in words]) if words != _words else (), changed)
        _variables, _words = raw, words


def _without_secrets_names(words: list[str]) -> list[str]:
    """What follows `mlshim submit --secret` is a name such as `wandb`, which must not vanish from the job's log."""
    if "submit" not in words[1:2]:
        return words
    pairs = itertools.pairwise(["", *words])
    return [word for before, word in pairs if "--secret" not in (before, word.partition("=")[0])]


def _spellings(value: str) -> set[str]:
    """As a repr, JSON, a URL or a shell would show it, and each line of a key that has several."""
    import json
    from urllib.parse import quote, quote_plus, unquote

    value = value.strip()
    raw = value.encode(errors="backslashreplace")
    escaped = (repr(value)[1:-1], repr(f'{value}"')[1:-2], json.dumps(value)[1:-1], value.replace("'", "'\"'\"'"))
    lines = (line for line in value.split() if len(line) >= 16)
    # Of a webhook's address, an error from requests shows only the path, which is the secret part.
    path = re.findall(r"\Ahttps?://[^/\s]+(/\S{16,})\Z", value)
    return {value, *path, *escaped, quote(raw), quote(raw, safe=""), quote_plus(raw), unquote(value), *lines}


def _occurrences(value: str, text: str) -> list[Span]:
    pattern = re.escape(value)
    if len(value) < 6:  # It may well be part of an innocent word or number.
        pattern = rf"(?<!\w)(?<!\d\.){pattern}(?!\w)"
    return [found.span() for found in re.finditer(pattern, text)]


@functools.lru_cache(maxsize=1024)
def _certainty(name: str) -> bool | None:
    """True for a secret's name, False where the value must decide, and None for any other name."""
    if len(name) > 256 or not _NAME_CLUES.search(name.lower()) or name == "PWD" or "=" in name:
        return None
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]
    while words and re.fullmatch(_SUFFIX, words[-1]):
        words.pop()
    if words[-2:] in (["key", "id"], ["webhook", "url"]):
        words.pop()
    before, last = ["", "", *words][-2:]
    if last.endswith(_SURE):
        return words[0] not in _SWITCHES
    if joined := re.fullmatch("(.+)(token|key|pass)", last):  # As in ACCESSKEY, but not `monkey` or `bypass`.
        return joined[1] in _SURE_AFTER.split() or None
    if last not in _DOUBTFUL + _VAGUE or before in _NEVER_AFTER.split():
        return None
    if last in _VAGUE or words[0] in _SWITCHES:
        return False
    is_setting = name.isupper() or name.startswith("-")
    return before in _SURE_AFTER.split() or (is_setting and last != "key")


def _is_secret(name: str, value: str) -> bool:
    if (sure := _certainty(name)) is None:
        return False
    value = value.strip()
    if len(value) < 512 and (_compiled(_BLANK).fullmatch(value) or _compiled(_FILE).fullmatch(value)):
        return False
    if len(value) < 32 and _compiled(_NUMBER).fullmatch(value):
        return sure and value.isdigit() and not name.lower().endswith("token")  # A PIN, but not a token's number.
    return sure or _looks_like_a_key(value)


def _looks_like_a_key(value: str) -> bool:
    if len(value) < 8 or not _compiled(r"[\w+/=.:~\r\n-]+", re.ASCII).fullmatch(value):
        return False
    if len(value) < 512 and _compiled(_PATH).fullmatch(value):
        return False
    return not all(len(word) <= 14 and _compiled(_WORD).fullmatch(word) for word in re.split("[_./:]", value))


def _told_by_context(text: str) -> list[Span]:
    lower, spans = text.lower(), []
    for clue, pattern in _SHAPES:
        if clue in lower:
            spans += [found.span(1) for found in _compiled(pattern).finditer(text) if found[1]]
    if _NAME_CLUES.search(lower):
        spans += _named_values(text)
    return spans


def _named_values(text: str) -> Iterator[Span]:
    sources = (found.span() for found in _compiled(_SOURCE_LINES).finditer(text))
    source, position = (0, 0), 0
    while named := _compiled(_NAME).search(text, position):
        name, between, position = named[1] or named[3], named[2] or named[4], named.end()
        if _certainty(name) is None:
            continue
        if name.lower().endswith("authorization") and _compiled(rf"""(?i)b?\\?['"]?{_SCHEMES}""").match(text, position):
            continue  # A shape covers it, and keeps the scheme.
        while source[1] <= position:
            source = next(sources, (len(text) + 1, len(text) + 1))
        # In a traceback's `login(token=name)`, and before a nested value, only what follows can be a secret.
        is_code = source[0] <= position and name[0] != "-" and text[named.start() - 1] in "( ,'\""
        is_code = is_code and (between != "=" or text[named.start() - 1] not in "'\"")
        skip = r"""(?![bfr]['"])[A-Za-z_]""" if is_code else _EXPRESSION
        if _compiled(rf"""{skip}|[\[{{(]+['"\]}})]|\[redacted\]""").match(text, position):
            continue
        if found := _compiled(_VALUE).match(text, position):
            group, position = found.lastindex or 0, found.end()
            value, start = found[group], found.start(group)
            if group == 4:
                value = value.rstrip(")]},;") if not value.startswith(("{", "${")) else value
                if "=" not in between and _is_prose(name, value, text[position : position + 2]):
                    continue
            if _is_secret(name, value):
                yield start, start + len(value)


def _is_prose(name: str, word: str, after: str) -> bool:
    """As in "--api-key: expected one argument", and a usage line's `--api-key API_KEY`."""
    if word == name.lstrip("-").replace("-", "_").upper():
        return True
    return word.isalpha() and word[1:] == word[1:].lower() and len(word) <= 14 and bool(re.match(r" [^\s-]", after))


_look()  # Now, since a careful trainer takes its secrets out of the environment.
