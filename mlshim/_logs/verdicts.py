"""Reads a failed write, and says whose it was, why it failed, and which command fixes it."""

from __future__ import annotations

from shlex import quote
from typing import Any, Literal, NamedTuple

from mlshim._core import credentials, google_errors
from mlshim._core.google_errors import is_tenant
from mlshim._core.secrets import redact
from mlshim._logs.values import cut
from mlshim.findings import Finding

CHECK = "logging"
_ENDPOINT = "MLSHIM_LOGGING_ENDPOINT"
_SET_PROJECT = 'export CLOUD_ML_PROJECT_ID="$(gcloud config get-value project)"'


class Caller(NamedTuple):
    account: str | None
    project: str | None
    inferred: bool
    """Whether the project came from the credentials."""
    endpoint: str | None

    def __str__(self) -> str:
        return f"account {self.account or '(unknown)'}, project {self.project or '(unknown)'}"


class Failure(NamedTuple):
    finding: Finding
    kind: Literal["refused", "transient", "invalid"] = "refused"
    """A refusal lasts until someone acts. An invalid request would fail however often it was sent."""
    rejected: frozenset[int] | None = None
    """The entries at fault, where the service stored all the others."""


def _failed(caller: Caller, cause: str, fix: str) -> Finding:
    return Finding(CHECK, "fail", redact(f"cannot write to Cloud Logging ({caller}): {cause}"), redact(fix))


def passed(caller: Caller) -> Finding:
    detail = f"wrote an entry to Cloud Logging ({caller})"
    if caller.inferred and is_tenant(caller.project):
        return Finding(CHECK, "warn", f"{detail}, but that looks like Google's tenant project", _SET_PROJECT)
    return Finding(CHECK, "ok", detail)


def bad_endpoint(error: ValueError, caller: Caller) -> Failure:
    return Failure(_failed(caller, str(error), f"unset {_ENDPOINT}"))


def no_project(caller: Caller) -> Failure:
    cause = "no project is set, in CLOUD_ML_PROJECT_ID or in the credentials"
    return Failure(_failed(caller, cause, "gcloud config set project PROJECT_ID, or set CLOUD_ML_PROJECT_ID"))


def no_network(caller: Caller, why: str) -> Failure:
    if caller.endpoint:
        fix = f"start the service that {_ENDPOINT} names, or unset that variable"
    else:
        fix = (
            "check the network and any proxy. A VM with no external address needs Private Google Access:\n"
            "gcloud compute networks subnets update SUBNET --region=REGION --enable-private-ip-google-access"
        )
    cause = f"no network path to {caller.endpoint or 'logging.googleapis.com'} ({why})"
    return Failure(_failed(caller, cause, fix), "transient")


def diagnose(error: Exception, caller: Caller) -> Failure:
    if isinstance(error, credentials.NoCredentials):
        return Failure(_failed(caller, str(error), credentials.FIX))
    # By name, since the failure may be that Google's libraries cannot be imported.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    said = cut(redact(str(error.args[0] if error.args else error)), 400)
    if "GoogleAPICallError" in kinds:
        return _from_reply(error, caller)
    if "RefreshError" in kinds:
        finding = _failed(caller, f"the credentials gave no token ({said})", credentials.FIX)
        return Failure(finding, "transient" if getattr(error, "retryable", False) else "refused")
    if isinstance(error, OSError) or kinds & {"TransportError", "TimeoutError"}:
        return no_network(caller, cut(google_errors.root_cause(error), 200))
    cause = f"the client library failed ({type(error).__name__}: {said})"
    return Failure(_failed(caller, cause, "run `python -m pip check`, and mend the versions that it names"))


def _from_reply(error: Any, caller: Caller) -> Failure:
    status, reply = error.response.status_code, google_errors.read_reply(error.response.content)
    message = (error.response.reason or "") if reply.details is None else reply.message
    try:
        rejected = frozenset(map(int, (reply.details or {}).get("logEntryErrors", ()))) or None
    except (ValueError, TypeError):
        rejected = None
    answer = f"the service answered {status}: {cut(message, 400)}"
    if status in google_errors.TRANSIENT_STATUSES:
        fix = "try again later; see https://status.cloud.google.com, and for a 429 the project's logging quota"
        return Failure(_failed(caller, answer, fix), "transient")
    if status == 401:
        return Failure(_failed(caller, f"the credentials were not accepted; {answer}", credentials.FIX))
    explained = _explain(status, reply.reason, reply.consumer, caller)
    if explained:
        return Failure(_failed(caller, *explained))
    fix = f"check that the project exists: gcloud projects describe {quote(caller.project or '')}"
    return Failure(_failed(caller, answer, fix), "invalid" if status in (400, 413) else "refused", rejected)


def _explain(status: int, reason: str, consumer: str, caller: Caller) -> tuple[str, str] | None:
    """The cause and the fix of a refusal."""
    project = caller.project or ""
    charged = consumer or project
    wrong_project = is_tenant(consumer) or (caller.inferred and is_tenant(project))
    if status == 403 and wrong_project and reason != "ACCESS_TOKEN_SCOPE_INSUFFICIENT":
        return (
            f"{charged if is_tenant(charged) else project} is the wrong project: it is Google's tenant project, "
            "which a Vertex job's credentials name, and not yours",
            f"give the job your own project:\n{_SET_PROJECT}",
        )
    if reason == "SERVICE_DISABLED":
        cause = f"the Cloud Logging API is disabled in project {charged}"
        if charged != project:
            cause += " (if that is not yours, the credentials charge their calls to the wrong project)"
        return cause, f"gcloud services enable logging.googleapis.com --project={quote(charged)}"
    if explained := google_errors.explain(reason, "logging.googleapis.com", charged, caller.account):
        return explained
    if status == 403:
        cause = "the account lacks the Logs Writer role (permission logging.logEntries.create)"
        if is_tenant(project):
            cause += ", or this is the wrong project: a name that ends in -tp is usually Google's tenant project"
        return cause, google_errors.grant_in_project(project, caller.account, "logging.logWriter")
    return None
