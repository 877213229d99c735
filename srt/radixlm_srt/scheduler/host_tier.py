"""The tier in host memory, as the rest of the scheduler sees it."""

import time

from ..common.messages import Limits
from .host_cache import HostCache
from .kv_cache import KVCache
from .leases import Leases
from .loads import Loads
from .request import Request
from .stores import Stores


class HostTier:
    """A second cache behind the device's. Text is stored as it is computed, and loaded on a hit."""

    def __init__(self, limits: Limits, device_cache: KVCache, lease_seconds: float) -> None:
        self.cache = HostCache(limits.host_tokens, limits.host_extras)
        self.stores = Stores(device_cache, self.cache)
        self.loads = Loads(device_cache, self.cache)
        # A program has a lease here too, so that its lease on the device can give way.
        self.leases = Leases(self.cache.tree, limits.host_tokens, lease_seconds, time.monotonic)

    @property
    def busy(self) -> bool:
        return bool(self.stores.under_way or self.stores.gathering.locked or self.loads.under_way)

    def store(self, request: Request) -> None:
        """Have a running request's text copied, as far as the device's tree holds it."""
        kv = request.kv
        if kv.bypasses_cache or not kv.shared or kv.node.is_hidden():
            return
        node = self.stores.add(request)
        if request.finished and (lease := self.leases.find(request.job.lease)):
            self.leases.hold(lease, node)

    def isolate(self, request: Request) -> None:
        """Hide the text of a request whose logits were not finite."""
        self.cache.hide(request.tokens.known, request.job.cache_salt)

    def flush(self) -> None:
        self.leases.drop_all()
        self.cache.flush()
        self.loads.void_all()
