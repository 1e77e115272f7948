"""One TLS context for all of a link's connections.

urllib3 makes one per connection and reads the CA bundle into each. That costs about 50 ms of CPU a stream.
"""

from __future__ import annotations

import ssl
import threading
from collections.abc import Callable
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH

from mlshim._storage.store import BATCH


class _SharedContext(ssl.SSLContext):
    """urllib3 repeats its set-up for every connection. OpenSSL must not be changed while other threads use it."""

    def __init__(self, _protocol: int) -> None:
        self._done: set[str] = set()
        self._lock = threading.Lock()

    def _once(self, step: Callable[..., None], *args: Any, **options: Any) -> None:
        with self._lock:
            if (key := repr((step.__name__, args, options))) not in self._done:
                step(*args, **options)
                self._done.add(key)

    def load_verify_locations(self, *args: Any, **options: Any) -> None:
        self._once(super().load_verify_locations, *args, **options)

    def set_alpn_protocols(self, *args: Any, **options: Any) -> None:
        self._once(super().set_alpn_protocols, *args, **options)


class SharedTlsAdapter(HTTPAdapter):
    def __init__(self) -> None:
        self._context = _SharedContext(ssl.PROTOCOL_TLS_CLIENT)  # This protocol checks certificates and host names.
        self._context.minimum_version = ssl.TLSVersion.TLSv1_2
        super().__init__(pool_maxsize=2 * BATCH)

    def send(self, request: PreparedRequest, *args: Any, **options: Any) -> Response:
        # Told only to verify, requests 2.32.3 and 2.32.4 take it that a context of ours has its authorities already.
        if options.get("verify", True) is True:
            options["verify"] = DEFAULT_CA_BUNDLE_PATH
        return super().send(request, *args, **options)

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, **options, ssl_context=self._context)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, **options, ssl_context=self._context)
