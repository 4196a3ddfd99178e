"""The one error that people are meant to read."""

from dflash_ddp.core.redaction import redacted


class UserError(Exception):
    """A mistake or limit that the user can fix: shown once, with no traceback. Name the cause and the remedy."""

    def __init__(self, *words: object) -> None:
        """They may repeat arguments for vLLM."""
        super().__init__(*(redacted(each) if isinstance(each, str) and "--" in each else each for each in words))

    @property
    def would_recur(self) -> bool:
        """A mistake would, after a restart. A disk, the hub or a server may be back by then."""
        return not isinstance(self, Outage) and not isinstance(self.__cause__, OSError | Outage)


class Outage(UserError):
    """Something outside the job has failed, and may be back when the job is started again."""


class Stopped(UserError):
    """The job was asked to end."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Damaged(UserError):
    """One of our own files is not as it was written."""
