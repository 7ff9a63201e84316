"""Create a managed online endpoint and its deployment."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient, load_online_deployment, load_online_endpoint
from azure.core.exceptions import AzureError, ResourceNotFoundError

from ner_trainer.azure.endpoint import ENDPOINT_FILE
from ner_trainer.azure.endpoint.deployment_file import read_deployment
from ner_trainer.azure.service import following
from ner_trainer.azure.service.checks import check_workspace
from ner_trainer.azure.service.outages import is_transient, retrying
from ner_trainer.azure.service.refusals import explaining_errors, one_line
from ner_trainer.console import log
from ner_trainer.errors import InputError, NerTrainerError, TrainingError

LOG_LINES = 30


def deploy(client: MLClient, deployment_file: Path, *, wait: bool) -> str:
    """Returns the endpoint's name. One that exists keeps its settings, and its other deployments their traffic."""
    if not wait:
        raise InputError("A deployment gets its traffic only once it is up, so it must be waited for. Drop --no_wait.")
    read_deployment(deployment_file)  # for what the SDK's loader lets through
    deployment = _load(load_online_deployment, deployment_file)
    name = deployment.endpoint_name = str(deployment.endpoint_name).lower()  # as the SDK has the endpoint's own
    with explaining_errors(client, "the endpoint"):
        check_workspace(client)
        retrying(lambda: _create_endpoint(client, name, deployment_file.with_name(ENDPOINT_FILE)))
    remove = f"The endpoint's instances are billed until you run `az ml online-endpoint delete --name {name}`."
    retry = (
        "Azure cannot update a deployment that never came up, so before you submit again, run "
        f"`az ml online-deployment delete --endpoint-name {name} --name {deployment.name}` if this one is new."
    )
    log.info(f"Creating the deployment {deployment.name}. Azure builds an image first, which takes many minutes.")
    try:
        with explaining_errors(client, "the deployment"):
            _create_deployment(client, deployment)
            endpoint = retrying(lambda: _route_traffic(client, name, deployment.name))
    except KeyboardInterrupt:
        log.warning(f"Azure goes on with the deployment. Submit it again to give it its traffic. {remove}")
        raise
    except NerTrainerError as error:
        _show_log(client, name, deployment.name)
        raise type(error)(f"{error} {retry} {remove}") from error
    print(f"Deployed {name}: {endpoint.scoring_uri}", flush=True)
    log.info(f"For its key, run `az ml online-endpoint get-credentials --name {name}`. {remove}")
    return name


def _load(loader: Any, file: Path) -> Any:
    try:
        return loader(file)
    except Exception as error:  # the SDK, marshmallow and the YAML parser each raise their own kinds
        raise InputError(f"Cannot load {file}: {one_line(error)}") from None


def _create_endpoint(client: MLClient, name: str, file: Path) -> None:
    """Create the endpoint, unless it exists. After an outage, Azure may still be creating it."""
    with suppress(ResourceNotFoundError):
        _wait_until_settled(lambda: client.online_endpoints.get(name))
        return
    endpoint = _load(load_online_endpoint, file)
    if endpoint.name != name:
        raise InputError(f"The deployment is for the endpoint {name}, but {file} names {endpoint.name}. Change one.")
    log.info(f"Creating the endpoint {name}.")
    client.online_endpoints.begin_create_or_update(endpoint).result()


def _create_deployment(client: MLClient, deployment: Any) -> None:
    """Create the deployment and wait for it. The SDK's poller dies in an outage, while Azure goes on."""
    poller = retrying(lambda: client.online_deployments.begin_create_or_update(deployment))
    try:
        poller.result()
    except AzureError as error:
        if not is_transient(error):
            raise
        state = _wait_until_settled(lambda: client.online_deployments.get(deployment.name, deployment.endpoint_name))
        if state != "Succeeded":
            raise TrainingError(f"The deployment {deployment.name} ended as {state}.") from None


def _wait_until_settled(get: Callable[[], Any]) -> str:
    """Wait until Azure has finished with an endpoint or a deployment, and return its state."""
    while True:
        state = retrying(get).provisioning_state
        if (state := str(getattr(state, "value", state))) not in ("Creating", "Updating", "Scaling"):
            return state
        time.sleep(following.POLL_SECONDS)


def _route_traffic(client: MLClient, name: str, deployment: str) -> Any:
    endpoint = client.online_endpoints.get(name)
    if serving := [other for other, share in endpoint.traffic.items() if share and other != deployment]:
        log.warning(
            f"The traffic stays as it was, since {serving[0]} is serving. To switch, run "
            f'`az ml online-endpoint update --name {name} --traffic "{deployment}=100 {"=0 ".join(serving)}=0"`.'
        )
        return endpoint
    endpoint.traffic = {deployment: 100}
    return client.online_endpoints.begin_create_or_update(endpoint).result()


def _show_log(client: MLClient, endpoint: str, deployment: str) -> None:
    try:
        text = client.online_deployments.get_logs(deployment, endpoint, LOG_LINES)
    except AzureError:  # it never started
        return
    print(text, flush=True)
