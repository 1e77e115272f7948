"""The built-in errors that storage raises, each with its cause and its fix."""

from __future__ import annotations

import errno
import shlex

from mlshim._core import credentials
from mlshim._core.secrets import redact
from mlshim._core.urls import Url

_SIGN_IN = "Cannot sign in to Cloud Storage"


def error(code: int, message: str, url: Url | str) -> OSError:
    """`OSError` picks the subclass that belongs to `code`."""
    return OSError(code, redact(message), str(url))


def missing(url: Url) -> OSError:
    return error(errno.ENOENT, "No such object or folder (names are case-sensitive)", url)


def missing_bucket(url: Url) -> OSError:
    create = f"gcloud storage buckets create gs://{url.bucket}"
    return error(errno.ENOENT, f"The bucket {url.bucket} does not exist: check its spelling, or run `{create}`", url)


def is_a_folder(url: Url | str) -> OSError:
    return error(errno.EISDIR, "This is a folder, not a file: name a file inside it", url)


def not_a_folder(file: Url, url: Url) -> OSError:
    return error(errno.ENOTDIR, f"{file} is a file, not a folder: pass the folder that holds it", url)


def exists(url: Url | str) -> OSError:
    return error(errno.EEXIST, "This already exists: remove it, or choose another name", url)


def changed(url: Url) -> OSError:
    return error(errno.ESTALE, "Someone else replaced or removed the object meanwhile: open it again", url)


def corrupted(url: Url) -> OSError:
    return error(errno.EIO, "The data was damaged in transit (its CRC32C does not match): try again", url)


def no_credentials(cause: str, url: Url) -> OSError:
    return error(errno.EACCES, f"{_SIGN_IN}: {cause}. To fix it: {credentials.FIX}", url)


def is_sign_in_failure(exc: OSError) -> bool:
    return str(exc.strerror).startswith(_SIGN_IN)


def forbidden(url: Url, account: str | None, said: str) -> OSError:
    member = "user:ACCOUNT"
    if account:
        member = f"{'serviceAccount' if account.endswith('.gserviceaccount.com') else 'user'}:{account}"
    grant = (
        f"gcloud storage buckets add-iam-policy-binding gs://{url.bucket} "
        f"--member={shlex.quote(member)} --role=roles/storage.objectUser"
    )
    who = account or "This account"
    return error(errno.EACCES, f"{who} was refused ({said.rstrip('. ')}). Grant it access with `{grant}`", url)


def with_kept_copy(exc: BaseException, kept: str, url: Url) -> OSError:
    """`exc` again, saying where the bytes that could not be stored are."""
    code, why = (exc.errno, exc.strerror) if isinstance(exc, OSError) and exc.errno else (errno.EIO, repr(exc))
    return error(code, f"{why}. What you wrote is kept in {kept}", url)
