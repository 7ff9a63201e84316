"""Azure's errors, each with its fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from azure.ai.ml import MLClient
from azure.ai.ml.exceptions import MlException
from azure.core.exceptions import (
    ClientAuthenticationError,
    HttpResponseError,
    ServiceRequestError,
    ServiceResponseError,
)

from ner_trainer.azure.service.outages import THROTTLED, TIMED_OUT
from ner_trainer.errors import InputError, NerTrainerError, TrainingError, first_line

MORE_QUOTA = "Request more under Quota in the Azure ML studio, or choose fewer nodes or another VM size."
QUOTA_ADVICE = f"{MORE_QUOTA} Spot nodes (--spot) have a quota of their own."
# By the code of a 403 from the storage account, where a role on the workspace counts for nothing.
STORAGE_ADVICE = {
    "AuthorizationPermissionMismatch": "Ask for the Storage Blob Data {role} role on the workspace's storage account.",
    "AuthorizationFailure": (
        "The storage account's firewall keeps this machine out. Work from inside its network, or have it let you in."
    ),
    "KeyBasedAuthenticationNotPermitted": (
        "The storage account takes no shared keys. Make the workspace's datastores identity-based."
    ),
    "AuthenticationFailed": "The datastore's key or token is stale. Renew it, or run `az ml workspace sync-keys`.",
}


def one_line(message: object) -> str:
    """Without the colours and the advertisement that the SDK gives its messages."""
    text = re.sub(r"\x1b\[\d+m", "", str(message)).partition("Resolutions:")[0].partition("Additional Resources:")[0]
    return " ".join(text.split())


def storage_advice(error: BaseException | None, role: str) -> str:
    """Empty unless the storage account refused. The SDK wraps such errors in its own."""
    while error:
        headers = getattr(getattr(error, "response", None), "headers", {})
        if advice := STORAGE_ADVICE.get(headers.get("x-ms-error-code", "")):
            return advice.format(role=role)
        error = error.__cause__ or error.__context__
    return ""


@contextmanager
def explaining_errors(client: MLClient, what: str) -> Iterator[None]:
    try:
        yield
    except NerTrainerError:
        raise
    except Exception as error:  # the SDK raises a bare Exception for some refusals
        if explained := _explained(error, client, what):
            raise explained from error
        raise


def _explained(error: Exception, client: MLClient, what: str) -> NerTrainerError | None:
    workspace = f"the workspace {client.workspace_name} in the resource group {client.resource_group_name}"
    if advice := storage_advice(error, "Contributor"):
        return InputError(f"The storage account refused the upload. {advice}")
    if isinstance(error, ClientAuthenticationError):
        return InputError(
            f"Cannot log in to Azure ({first_line(error).rstrip('.')}). Run `az login`, or set AZURE_TENANT_ID, "
            "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
        )
    if isinstance(error, ServiceRequestError | ServiceResponseError):
        return TrainingError(f"Cannot reach Azure ({first_line(error)}). Check the network and the proxy.")
    if not isinstance(error, HttpResponseError | MlException):
        return None
    status, said = getattr(error, "status_code", None) or 400, one_line(getattr(error, "message", error))
    if "quota" in said.lower() and status != THROTTLED:
        return InputError(
            f"The subscription lacks the quota: {said} {QUOTA_ADVICE if what == 'the job' else MORE_QUOTA}"
        )
    if status in (TIMED_OUT, THROTTLED):
        return TrainingError(f"Azure is too busy to take {what}: {said} Nothing needs fixing. Try again later.")
    if status >= 500:
        return TrainingError(f"Azure failed: {said} Look for {what} in the studio, then try again.")
    fixes = {403: f"Ask for the AzureML Data Scientist role on {workspace}.", 404: f"Check that {workspace} has it."}
    return InputError(f"Azure refused {what}: {said} {fixes.get(status, 'Fix it, and submit again.')}")
