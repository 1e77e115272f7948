"""A dry run by the grammar alone, for a library whose own parser cannot read a line without acting on it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from mlshim._flags.grammar import Argument, Grammar, Match, Part, Trial, UsageError


class Walk:
    """Shares out the words of one line."""

    def __init__(self, words: Sequence[str], grammar: Grammar) -> None:
        self.trial = Trial()
        self.values: list[tuple[Argument, list[str]]] = []
        """Each flag that was given, with its values."""
        self.fits = True
        """Every word has its place, and every name is spelled as declared."""
        self.needs_respelling = False
        """Some value is not as its flag wants it."""
        waiting = deque(words)
        command: Grammar | None = grammar
        while command is not None:
            command = self._read(waiting, command)

    def _read(self, words: deque[str], grammar: Grammar) -> Grammar | None:
        """Read one parser's share, and return the subcommand that follows."""
        given: list[object] = []
        self.trial.parts.append(Part(grammar, len(words), given))
        free, command = 0, None
        while words and command is None:
            word = words.popleft()
            if word == "--":
                free += len(words)
                words.clear()
            elif not grammar.is_flag(word):
                command = grammar.command(word)
                free += command is None
            elif match := self._match(word, grammar):
                given.append(match.flag.source)
                self._take(match, words, grammar)
        self.fits &= free <= grammar.most
        return command

    def _match(self, word: str, grammar: Grammar) -> Match | None:
        try:
            self.fits &= word.partition("=")[0] in grammar.flags or grammar.shortened(word) is not None
            return grammar.match(word)
        except UsageError:
            self.fits = False
            return None

    def _take(self, match: Match, words: deque[str], grammar: Grammar) -> None:
        flag = match.flag
        values = [] if match.value is None else [match.value]
        while match.value is None and words and len(values) < flag.most:
            due = len(values) < flag.least
            if words[0] == "--" or grammar.is_flag(words[0], value_due=due) or (not due and grammar.command(words[0])):
                break
            values.append(words.popleft())
            self.fits &= not (grammar.is_dashed(values[-1]) and " " not in values[-1] and grammar.misreads(values[-1]))
        self.values.append((flag, values))
        self.fits &= len(values) >= flag.least and not (flag.switch and values)
        self.needs_respelling |= any(flag.repair(value) != value for value in values)


def attempt(grammar: Grammar, words: list[str]) -> Trial | None:
    walk = Walk(words, grammar)
    return walk.trial if walk.fits and not walk.needs_respelling else None
