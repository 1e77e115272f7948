"""Errors that the layers share."""


class UserError(Exception):
    """A user's mistake. Its message, which names the cause and the fix, is printed without a traceback."""
