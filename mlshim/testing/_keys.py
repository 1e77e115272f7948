"""The throw-away certificate authority and service-account key. Both are made once in a process: keys are slow."""

from __future__ import annotations

import functools
import json
import re
import ssl
from typing import TYPE_CHECKING

from mlshim.testing._access import ACCOUNT, PROJECT

if TYPE_CHECKING:
    import trustme

GOOGLE_HOST = re.compile(
    r"(storage|www|oauth2|logging|iamcredentials|secretmanager|[a-z0-9-]+-aiplatform)\.googleapis\.com"
)


@functools.cache
def _authority() -> trustme.CA:
    try:
        import trustme
    except ImportError as exc:
        raise ImportError(
            f"the local cloud needs mlshim's `testing` extra ({exc}): "
            "run `pip install '.[testing]'` in a checkout of mlshim, or `pip install trustme`"
        ) from exc
    return trustme.CA(organization_name="mlshim local cloud")


def authority_pem() -> bytes:
    return _authority().cert_pem.bytes()


@functools.cache
def tls_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _authority().issue_cert("*.googleapis.com").configure_cert(context)
    return context


@functools.cache
def _private_key() -> str:
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def service_account_key(url: str) -> bytes:
    key = {
        "type": "service_account",
        "project_id": PROJECT,
        "private_key_id": "local-cloud",
        "private_key": _private_key(),
        "client_email": ACCOUNT,
        "client_id": "1",
        "token_uri": f"{url}/token",
    }
    return json.dumps(key).encode()
