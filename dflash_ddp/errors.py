"""The one error that people are meant to read."""


class UserError(Exception):
    """A mistake or limit that the user can mend: shown once, with no traceback. Name the cause and the remedy."""
