"""The words meant for one parser or subcommand, and how they are written back once their roles are clear."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlshim._flags.grammar import Argument, Grammar, Match
from mlshim._flags.values import is_number, truth


@dataclass(eq=False)
class Known:
    """A declared flag, with its values."""

    match: Match
    values: list[str] = field(default_factory=list)
    on: bool = True


@dataclass(eq=False)
class Unknown:
    """An undeclared flag, with the words taken for its values."""

    words: list[str]
    stays: bool
    """It is written back where it stood."""

    @property
    def name(self) -> str:
        return self.words[0].partition("=")[0]


@dataclass(eq=False)
class Free:
    """A positional word."""

    word: str


@dataclass
class Line:
    grammar: Grammar
    items: list[Known | Unknown | Free] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)
    """Words that pass through untouched: a subcommand's name, a remainder, or `--` and all after it."""

    @property
    def free(self) -> list[Free]:
        return [item for item in self.items if isinstance(item, Free)]

    @property
    def known(self) -> list[Known]:
        return [item for item in self.items if isinstance(item, Known)]

    @property
    def unknown(self) -> list[Unknown]:
        return [item for item in self.items if isinstance(item, Unknown)]

    @property
    def _passed(self) -> int:
        """How many words of `rest` go to positionals."""
        if self.grammar.command_names or any(known.match.flag.takes_rest for known in self.known):
            return 0
        return len(self.rest) - ("--" in self.rest)

    @property
    def room(self) -> int:
        """How many more words the positionals can use."""
        most = sum(positional.most for positional in self.grammar.positionals if not positional.discards)
        return max(0, most - len(self.free))

    def words(self) -> list[str]:
        grammar = self.grammar
        takers = iter(self._takers())
        words: list[str] = []
        wants_more = False
        for item in self.items:
            if isinstance(item, Known):
                if written := self._write(item):
                    words += written
                    wants_more = item.match.value is None and len(item.values) < item.match.flag.most
                    wants_more &= not item.match.flag.takes_rest
            elif isinstance(item, Free):
                # A flag that stood between the two is gone, and `--tags a b` must not swallow this word.
                words += [grammar.separator] if wants_more and grammar.separator else []
                taker = next(takers, None)
                words.append(self._value(taker, item.word) if taker else item.word)
                wants_more = False
            elif item.stays:
                words += item.words
                wants_more = False
        if wants_more and grammar.separator and self.rest[:1] not in ([], ["--"]):
            words.append(grammar.separator)
        return words + self.rest

    def _takers(self) -> list[Argument]:
        """The positional that each free word goes to."""
        spare = max(0, len(self.free) + self._passed - self.grammar.least)
        takers = []
        for positional in self.grammar.positionals:
            extra = min(spare, positional.most - positional.least)
            spare -= extra
            takers += [positional] * (positional.least + extra)
        return takers

    def _value(self, argument: Argument, word: str) -> str:
        word = argument.repair(word)
        return f" {word}" if argument.converts and self._is_misread(word) else word

    def _is_misread(self, word: str) -> bool:
        return self.grammar.is_dashed(word) and is_number(word) and self.grammar.misreads(word)

    def _write(self, known: Known) -> list[str]:
        flag, head, joiner, value = known.match
        if flag.switch and (value is None or truth(value) is not None):
            if any(later.match.flag is flag and not later.on for later in self.known[self.known.index(known) :]):
                return [flag.opposite] if flag.opposite and not known.on else []
            return [head]
        if value is not None:
            value = flag.repair(value)
            return [head + joiner + value] if joiner or value else [head, value]
        if not known.values and flag.implied is not None:
            return [head, flag.implied]
        if len(known.values) == 1 and self._is_misread(known.values[0]):
            joiner = "=" if head in self.grammar.flags or head[1] in self.grammar.prefixes else ""
            return [head + joiner + flag.repair(known.values[0])]
        return [head, *(self._value(flag, word) for word in known.values)]
