"""Run history: a job's logs, its error, and where its outputs are.

The SDK's own `jobs.stream` crashes unless the workspace's storage has a key, and `jobs.download` on any model. These
are the requests behind them, sent through its private clients. That is why setup.cfg caps its version.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from azure.ai.ml import MLClient
from azure.ai.ml._artifacts._artifact_utilities import download_artifact_from_aml_uri


class Details(NamedTuple):
    logs: dict[str, str]  # a signed address for each file's name
    error: str


def details_of(client: MLClient, job: str) -> Details:
    details = client.jobs._runs_operations.get_run_details(job)
    error = details.error.error if details.error else None
    return Details(dict(details.log_files or {}), str(error.message or "") if error else "")


def read_log(client: MLClient, address: str) -> str:
    response = client.jobs._requests_pipeline.get(address, connection_timeout=10, read_timeout=120)
    if response.status_code == 404:  # listed, and not yet written
        return ""
    response.raise_for_status()
    return bytes(response.content).decode(errors="replace")


def output_address(client: MLClient, job: str, output: str) -> str | None:
    """In a datastore. Run history lists an output as an asset, which another service resolves."""
    asset = (client.jobs._runs_operations.get_run_data(job).run_metadata.outputs or {}).get(output)  # type: ignore[union-attr]
    if asset is None:
        return None
    is_model = str(asset.type).endswith("Model")
    service: Any = client.jobs._model_dataplane_operations if is_model else client.jobs._dataset_dataplane_operations
    resolved = service._operation.batch_get_resolved_uris(
        *(client.subscription_id, client.resource_group_name, client.workspace_name),
        body={"values": [asset.asset_id]},
        cls=lambda answer, *_: json.loads(answer.http_response.text()),
    )
    return str(resolved["values"][asset.asset_id]["path" if is_model else "uri"])


def download_folder(client: MLClient, address: str, folder: Path) -> None:
    """With the slash, since storage matches by prefix: model would bring model_2 too."""
    download_artifact_from_aml_uri(address.rstrip("/") + "/", str(folder), client.datastores)
