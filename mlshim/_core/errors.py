"""Errors that the layers share. Each has a `cause`, a `fix` and a `where`, which become one message last of all."""

from __future__ import annotations


def message(cause: str, fix: str | None) -> str:
    """A fix that is a sentence follows a full stop. One that is a clause follows a colon, but not a second one."""
    if not fix:
        return cause
    joint = ". " if fix[0].isupper() else ". To fix it: " if ": " in cause or fix.startswith("gcloud") else ": "
    return cause + joint + fix


def cause_of(error: BaseException) -> str:
    """Any error's cause, without its fix or its path."""
    return _field(error, "cause") or _field(error, "strerror") or str(error)


def fix_of(error: BaseException) -> str | None:
    return _field(error, "fix")


def _field(error: BaseException, name: str) -> str | None:
    value = getattr(error, name, None)  # Other libraries' errors use these names for other things.
    return value if isinstance(value, str) else None


class UserError(Exception):
    """A user's mistake. It is printed without a traceback."""

    def __init__(self, cause: str, fix: str | None = None, where: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.where = cause, fix, where

    def __str__(self) -> str:
        return (f"{self.where}: " if self.where else "") + message(self.cause, self.fix)
