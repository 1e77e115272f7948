"""A parse result that answers `job_dir` without holding it, so that `train(**vars(args))` keeps working."""

from __future__ import annotations

import argparse
import contextlib
import copy
from typing import Any


class _Answering(argparse.Namespace):
    """Each result has a subclass of its own, whose class attributes are the answers."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Trainers pickle their arguments beside the model, for programs that have no mlshim.
        return argparse.Namespace, (), dict(vars(self))

    def __copy__(self) -> _Answering:
        return type(self)(**vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> _Answering:
        twin = memo[id(self)] = type(self)()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class _Bare(_Answering):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"no flag {name!r}: without a parser, mlshim.parse_args() knows only job_dir and verbosity. "
            "Pass the parser that declares it: mlshim.parse_args(parser)"
        )


def forget(namespace: Any) -> None:
    """Before a result is parsed into again: argparse sets no default for a name that answers already."""
    if isinstance(namespace, _Answering):
        namespace.__class__ = argparse.Namespace  # type: ignore[assignment]


def answer(namespace: Any, answers: dict[str, str | None], *, bare: bool = False) -> None:
    """Make `namespace` give these answers, except where it has values of its own."""
    if type(namespace) is argparse.Namespace:
        namespace.__class__ = type("Namespace", (_Bare if bare else _Answering,), dict(answers))
    # What is left: a `dest` of that name which was not given, or a namespace of the trainer's own class.
    for name, value in answers.items():
        if not hasattr(namespace, name) or (value is not None and getattr(namespace, name) is None):
            with contextlib.suppress(AttributeError):  # It has slots, or is frozen.
                setattr(namespace, name, value)
