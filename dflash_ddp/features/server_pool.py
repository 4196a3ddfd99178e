"""Requests over several servers. One that fails gets no more until it has passed its check again."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from dflash_ddp.config.sections import FeatureSettings
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.core.errors import UserError

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 10.0
Result = TypeVar("Result")


class BadReply(Exception):
    """Another try may go better."""


@dataclass
class _Member:
    url: str
    busy: int = 0
    asked: int = 0
    fault: str | None = None  # why it is left out


class ServerPool:
    def __init__(self, urls: list[str], check: Callable[[str], None], keys: FeatureSettings) -> None:
        """`check` takes a server's address. A UserError from it, or from a request, is final."""
        self._members, self._check, self._keys = [_Member(url) for url in urls], check, keys
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._refusal: UserError | None = None
        self.has_failed = False

    def check_all(self) -> None:
        for member in self._members:
            if not self._passes(member, self._keys.retries):
                raise UserError(f"features.url: {member.url} supplies no hidden states: {member.fault}.")

    def ask(self, request: Callable[[str], Result]) -> Result:
        tried: list[str] = []
        while True:
            member = self._take(tried)
            tried.append(member.url)
            try:
                return request(member.url)
            except BadReply as fault:
                self._leave_out(member, str(fault))
                if len(tried) > self._keys.retries:
                    raise UserError(
                        f"No hidden states for a conversation in {len(tried)} tries (features.retries). "
                        f"The last, at {member.url}: {fault}."
                    ) from None
            finally:
                with self._changed:
                    member.busy -= 1

    def close(self) -> None:
        self._closed.set()
        self._refuse(UserError("The job has ended."))

    def _take(self, tried: list[str]) -> _Member:
        with self._changed:
            if not self._changed.wait_for(lambda: self._refusal or self._working(), self._keys.patience_s):
                faults = "; ".join(f"{each.url}: {each.fault}" for each in self._members)
                self._refuse(
                    UserError(f"No server came back in features.patience_s={self._keys.patience_s:g}. {faults}.")
                )
            if self._refusal:
                raise self._refusal
            member = min(self._working(), key=lambda each: (tried.count(each.url), each.busy, each.asked))
            member.busy, member.asked = member.busy + 1, member.asked + 1
            return member

    def _working(self) -> list[_Member]:
        return [each for each in self._members if each.fault is None]

    def _leave_out(self, member: _Member, fault: str) -> None:
        with self._changed:
            if member.fault is None and not self._closed.is_set():  # Requests that fail together count once.
                member.fault = fault
                warn_from_any_rank(f"{member.url} is left out until it answers again: {fault}.")
                threading.Thread(target=self._readmit, args=[member], daemon=True).start()
            self.has_failed = True

    def _readmit(self, member: _Member) -> None:
        """A server that was started again may hold another model."""
        try:
            if self._passes(member, retries=None):
                warn_from_any_rank(f"{member.url} answers again.")
        except UserError as error:
            self._refuse(error)

    def _passes(self, member: _Member, retries: int | None) -> bool:
        for attempt in count():
            try:
                self._check(member.url)
                break
            except BadReply as fault:
                member.fault, self.has_failed = str(fault), True
            if attempt == retries or self._closed.wait(min(FIRST_PAUSE_S * 2 ** min(attempt, 20), LONGEST_PAUSE_S)):
                return False
        with self._changed:
            member.fault = None
            self._changed.notify_all()
        return True

    def _refuse(self, error: UserError) -> None:
        with self._changed:
            self._refusal = self._refusal or error
            self._changed.notify_all()
