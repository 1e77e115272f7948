"""Cloud Storage's routes for buckets."""

from __future__ import annotations

import functools
import re
from urllib.parse import parse_qs

from mlshim.testing import _projection
from mlshim.testing._access import Access
from mlshim.testing._messages import Call, Json, Reply, Request, number
from mlshim.testing._model import Bucket
from mlshim.testing._store import Store


class Buckets:
    def __init__(self, store: Store, access: Access) -> None:
        self._store, self._access = store, access

    def route(self, request: Request) -> Call | None:
        if request.path.rstrip("/") == "/storage/v1/b":
            method = {"GET": self._list, "POST": self._create}.get(request.method)
            return Call("bucket", functools.partial(method, request)) if method else None
        match = re.fullmatch(r"/storage/v1/b/([^/]+)/?(.*)", request.path)
        routes = {
            ("GET", ""): self._get,
            ("DELETE", ""): self._delete,
            ("GET", "storageLayout"): self._layout,
            ("GET", "iam/testPermissions"): self._test_permissions,
        }
        if match and (handler := routes.get((request.method, match[2]))):
            return Call("bucket", functools.partial(handler, request, match[1]), match[1])
        return None

    def _find(self, request: Request, name: str, permission: str, prefix: str = "") -> Bucket:
        bucket = self._store.shelf(name).bucket
        self._access.require_storage(request.account, permission, name, prefix)
        return bucket

    def _list(self, request: Request) -> Reply:
        self._access.require_storage(request.account, "storage.buckets.list", None)
        prefix = request.query.get("prefix", "")
        items = [bucket.resource() for bucket in self._store.buckets() if bucket.name.startswith(prefix)]
        return _projection.reply({"kind": "storage#buckets", **({"items": items} if items else {})}, request)

    def _create(self, request: Request) -> Reply:
        self._access.require_storage(request.account, "storage.buckets.create", None)
        body = request.json()
        bucket = Bucket(
            str(body.get("name", "")),
            body.get("storageClass") or "STANDARD",
            number(body.get("retentionPolicy") or {}, "retentionPeriod"),
            bool(body.get("defaultEventBasedHold")),
            bool((body.get("versioning") or {}).get("enabled")),
            hierarchical=bool((body.get("hierarchicalNamespace") or {}).get("enabled")),
        )
        self._store.create_bucket(bucket)
        return _projection.reply(bucket.resource(), request)

    def _get(self, request: Request, name: str) -> Reply:
        return _projection.reply(self._find(request, name, "storage.buckets.get").resource(), request)

    def _delete(self, request: Request, name: str) -> Reply:
        self._find(request, name, "storage.buckets.delete")
        self._store.delete_bucket(name)
        return Reply(204)

    def _layout(self, request: Request, name: str) -> Reply:
        resource = self._find(request, name, "storage.objects.list", request.query.get("prefix", "")).resource()
        place: Json = {
            key: resource[key] for key in ("location", "locationType", "hierarchicalNamespace") if key in resource
        }
        return Reply.json({"kind": "storage#storageLayout", "bucket": name, **place})

    def _test_permissions(self, request: Request, name: str) -> Reply:
        self._store.shelf(name)
        asked = parse_qs(request.raw_query).get("permissions", [])
        held = [permission for permission in asked if self._access.allows(request.account, permission, name)]
        return Reply.json({"kind": "storage#testIamPermissionsResponse", **({"permissions": held} if held else {})})
