"""Secret Manager, as far as reading a secret."""

from __future__ import annotations

import base64
import re

from mlshim.testing._access import Access
from mlshim.testing._messages import Call, Refusal, Reply, Request, rpc_error

_ROUTE = re.compile(r"/v1/(?P<secret>projects/[^/]+/secrets/(?P<id>[\w-]+))/versions/(?P<version>\w{1,20}):access")


class Secrets:
    def __init__(self, access: Access) -> None:
        self._access = access
        self.versions: dict[str, list[bytes]] = {}
        """By the secret's id, in whichever project."""

    def route(self, request: Request) -> Call | None:
        if request.method == "GET" and (at := _ROUTE.fullmatch(request.path)):
            return Call("secret", lambda: self._read(request, at), name=at["id"], error=rpc_error)
        return None

    def _read(self, request: Request, at: re.Match[str]) -> Reply:
        self._access.require(request.account, "secretmanager.versions.access")
        versions = {str(number): data for number, data in enumerate(self.versions.get(at["id"], ()), 1)}
        number = str(len(versions)) if at["version"] == "latest" else at["version"]
        if number not in versions:
            raise Refusal(404, f"Secret [{at['secret']}] not found or has no such version.")
        payload = {"data": base64.b64encode(versions[number]).decode()}
        return Reply.json({"name": f"{at['secret']}/versions/{number}", "payload": payload})
