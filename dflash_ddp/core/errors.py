"""The errors that users are meant to read."""

from dflash_ddp.core.command_lines import redacted


class UserError(Exception):
    """A mistake or limit that the user can fix. It is shown once with no traceback, so name the cause and the fix."""

    def __init__(self, *words: object) -> None:
        # A message may repeat the user's arguments for vLLM, and those may hold secrets.
        super().__init__(*(redacted(each) if isinstance(each, str) and "--" in each else each for each in words))

    @property
    def would_recur(self) -> bool:
        """Whether a restart would fail in the same way. A disk, the hub or a server may be back by then."""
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
