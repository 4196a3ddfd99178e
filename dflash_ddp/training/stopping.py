"""Moved to distributed/stop_requests.py."""

from dflash_ddp.distributed.stop_requests import latest_request, listening

__all__ = ["latest_request", "listening"]
