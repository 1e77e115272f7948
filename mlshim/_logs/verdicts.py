"""Reads a failed write, and says whose it was, why it failed, and which command fixes it."""

from __future__ import annotations

import re
from shlex import quote
from typing import Any, Literal, NamedTuple

from mlshim._core import credentials
from mlshim._core.secrets import redact
from mlshim._logs.values import cut
from mlshim.findings import Finding

CHECK = "logging"
_TRANSIENT = (408, 429, 500, 502, 503, 504)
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


def _is_tenant(project: str | None) -> bool:
    return (project or "").endswith("-tp")


def passed(caller: Caller) -> Finding:
    detail = f"wrote an entry to Cloud Logging ({caller})"
    if caller.inferred and _is_tenant(caller.project):
        return Finding(CHECK, "warn", f"{detail}, but that looks like Google's tenant project", _SET_PROJECT)
    return Finding(CHECK, "ok", detail)


def bad_endpoint(error: ValueError, caller: Caller) -> Failure:
    return Failure(_failed(caller, str(error), f"unset {_ENDPOINT}"))


def no_project(caller: Caller) -> Failure:
    cause = "no project is set, in CLOUD_ML_PROJECT_ID or in the credentials"
    return Failure(_failed(caller, cause, "gcloud config set project PROJECT_ID, or set CLOUD_ML_PROJECT_ID"))


def still_loading() -> Finding:
    detail = "no verdict: loading Google's libraries took most of the time allowed"
    return Finding(CHECK, "fail", detail, "try again when the machine is less busy")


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
        return no_network(caller, _root_cause(error))
    cause = f"the client library failed ({type(error).__name__}: {said})"
    return Failure(_failed(caller, cause, "run `python -m pip check`, and mend the versions that it names"))


def _root_cause(error: BaseException) -> str:
    """The socket's own words. The wrappers' hold object addresses, which make each failure look new."""
    for _ in range(10):
        error = error.__cause__ or error.__context__ or error
    return getattr(error, "strerror", None) or cut(str(error), 200) or type(error).__name__


def _from_reply(error: Any, caller: Caller) -> Failure:
    status = error.response.status_code
    try:
        body = error.response.json()["error"]
        message = str(body.get("message", ""))
        details = {key: value for detail in body.get("details", ()) for key, value in detail.items()}
        consumer = str(details.get("metadata", {}).get("consumer", "")).removeprefix("projects/")
        rejected = frozenset(map(int, details.get("logEntryErrors", ()))) or None
    except (ValueError, LookupError, TypeError, AttributeError):  # A proxy's page, not Google's envelope.
        message, details, consumer, rejected = error.response.reason or "", {}, "", None
    answer = f"the service answered {status}: {cut(message, 400)}"
    if status in _TRANSIENT:
        fix = "try again later; see https://status.cloud.google.com, and for a 429 the project's logging quota"
        return Failure(_failed(caller, answer, fix), "transient")
    if status == 401:
        return Failure(_failed(caller, f"the credentials were not accepted; {answer}", credentials.FIX))
    explained = _explain(status, str(details.get("reason") or _reason_in(message)), consumer, caller)
    if explained:
        return Failure(_failed(caller, *explained))
    fix = f"check that the project exists: gcloud projects describe {quote(caller.project or '')}"
    return Failure(_failed(caller, answer, fix), "invalid" if status in (400, 413) else "refused", rejected)


def _reason_in(message: str) -> str:
    """Older replies carry no reason."""
    for pattern, reason in (
        ("has not been used in project|is disabled", "SERVICE_DISABLED"),
        ("insufficient authentication scopes", "ACCESS_TOKEN_SCOPE_INSUFFICIENT"),
        ("requires billing", "BILLING_DISABLED"),
        ("serviceusage", "USER_PROJECT_DENIED"),
    ):
        if re.search(pattern, message):
            return reason
    return ""


def _grant(project: str, account: str | None, role: str) -> str:
    if account is None:  # A person's login does not carry their address.
        member = '"user:$(gcloud config get-value account)"'
    else:
        member = quote(f"{'serviceAccount' if account.endswith('.gserviceaccount.com') else 'user'}:{account}")
    return f"gcloud projects add-iam-policy-binding {quote(project)} --member={member} --role=roles/{role}"


def _explain(status: int, reason: str, consumer: str, caller: Caller) -> tuple[str, str] | None:
    """The cause and the fix of a refusal."""
    project = caller.project or ""
    charged = consumer or project
    if reason == "ACCESS_TOKEN_SCOPE_INSUFFICIENT":
        account = f" --service-account={quote(caller.account)}" if caller.account else ""
        return (
            "the token lacks the scope logging.write or cloud-platform, and no role makes up for that",
            f"stop the VM, then:\ngcloud compute instances set-service-account VM --zone=ZONE{account} "
            "--scopes=cloud-platform",
        )
    if status == 403 and (_is_tenant(consumer) or (caller.inferred and _is_tenant(project))):
        return (
            f"{charged if _is_tenant(charged) else project} is the wrong project: it is Google's tenant project, "
            "which a Vertex job's credentials name, and not yours",
            f"give the job your own project:\n{_SET_PROJECT}",
        )
    if reason == "SERVICE_DISABLED":
        cause = f"the Cloud Logging API is disabled in project {charged}"
        if charged != project:
            cause += " (if that is not yours, the credentials charge their calls to the wrong project)"
        return cause, f"gcloud services enable logging.googleapis.com --project={quote(charged)}"
    if reason == "BILLING_DISABLED":
        # This command asks for the project's ID, where the service names its number.
        named = f"\"$(gcloud projects describe {charged} --format='value(projectId)')\""
        return (
            f"billing is disabled for project {charged}",
            f"gcloud billing projects link {named if charged.isdecimal() else quote(charged)} "
            "--billing-account=BILLING_ACCOUNT_ID",
        )
    if reason == "USER_PROJECT_DENIED":
        return (
            f"the account may not use the quota project {charged}",
            _grant(charged, caller.account, "serviceusage.serviceUsageConsumer"),
        )
    if reason == "SECURITY_POLICY_VIOLATED":
        return (
            "a VPC Service Controls perimeter blocks the call",
            "ask the perimeter's administrator to let this account reach logging.googleapis.com; to find it:\n"
            "gcloud access-context-manager perimeters list --policy=POLICY_ID",
        )
    if status == 403:
        cause = "the account lacks the Logs Writer role (permission logging.logEntries.create)"
        if _is_tenant(project):
            cause += ", or this is the wrong project: a name that ends in -tp is usually Google's tenant project"
        return cause, _grant(project, caller.account, "logging.logWriter")
    return None
