"""The one error that people are meant to read."""


class UserError(Exception):
    """A mistake or limit that the user can fix: shown once, with no traceback. Name the cause and the remedy."""


class Damaged(UserError):
    """One of our own files is not as it was written."""
