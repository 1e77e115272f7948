"""doctor's checks of who is calling: the credentials, their project, and acting as a job's service account."""

from __future__ import annotations

import re
from typing import Any

from mlshim import job
from mlshim._core import credentials, google_errors, identity
from mlshim._core.credentials import Login
from mlshim._core.secrets import redact
from mlshim.findings import Finding

_TOKEN_SECONDS = 300


def sign_in(account: str | None) -> list[Finding]:
    """Fetch a real token. With an `account`, this process then acts as that account, unless a finding failed."""
    try:
        own = credentials.lookup()
    except credentials.NoCredentials as exc:
        return [Finding("credentials", "fail", str(exc), credentials.FIX)]
    from google.auth.exceptions import RefreshError, TransportError

    try:
        try:
            _fetch_token(own.credentials)
        except RefreshError as exc:
            return [Finding("credentials", "fail", f"the credentials gave no token ({exc.args[0]})", credentials.FIX)]
        if account is None:
            return [_as_self(own), _project(own)]
        try:
            assumed = _impersonate(own, account)
        except RefreshError as exc:
            return [_cannot_impersonate(own, account, str(exc.args[-1]))]
    except TransportError as exc:
        detail = f"the token service cannot be reached ({google_errors.root_cause(exc)})"
        return [Finding("credentials", "fail", detail, "check the network and any proxy")]
    credentials.assume(assumed)
    return [Finding("credentials", "ok", f"acting as {account}, through {_name(own)}"), _project(assumed)]


def _fetch_token(signer: Any) -> None:
    from google.auth.transport.requests import Request

    signer.refresh(Request())


def _name(login: Login) -> str:
    return login.account or "your own account"


def _as_self(own: Login) -> Finding:
    detail = f"signed in as {_name(own)}"
    if not identity.inside_job():
        detail += " (a job may run as another account: test that one with --service-account)"
    return Finding("credentials", "ok", detail)


def _impersonate(own: Login, account: str) -> Login:
    from google.auth import impersonated_credentials

    signer = impersonated_credentials.Credentials(
        source_credentials=own.credentials,
        target_principal=account,
        target_scopes=list(credentials.SCOPES),
        lifetime=_TOKEN_SECONDS,
    )
    _fetch_token(signer)
    # Google's own service agents live in projects named gcp-sa-*, where no job runs.
    home = re.fullmatch(r".+@(?!gcp-sa-)(.+)\.iam\.gserviceaccount\.com", account)
    return Login(signer, own.project or (home[1] if home else None))


def _cannot_impersonate(own: Login, account: str, body: str) -> Finding:
    reply = google_errors.read_reply(body)
    said = redact(reply.message)[:300]
    if reply.reason == "SERVICE_DISABLED":
        fix = "gcloud services enable iamcredentials.googleapis.com"
    elif account.partition("@")[2].startswith("gcp-sa-"):
        fix = "Google's own service agents cannot be impersonated: run `mlshim doctor` as the job's first step"
    else:
        fix = (
            f"check the account's spelling, then run `gcloud iam service-accounts add-iam-policy-binding {account} "
            f"--member={google_errors.member(own.account)} --role=roles/iam.serviceAccountTokenCreator`"
        )
    return Finding("credentials", "fail", f"{_name(own)} cannot act as {account}: {said}", fix)


def _project(login: Login) -> Finding:
    if project := job.current_job().project:
        return Finding("project", "ok", f"{project}, from CLOUD_ML_PROJECT_ID")
    fix = "run `gcloud config set project PROJECT_ID`, or set CLOUD_ML_PROJECT_ID"
    if login.project is None:
        return Finding("project", "warn", "the credentials name no project, and Cloud Logging needs one", fix)
    if google_errors.is_tenant(login.project):
        return Finding("project", "warn", f"{login.project} looks like Google's tenant project, not yours", fix)
    return Finding("project", "ok", f"{login.project}, from the credentials")
