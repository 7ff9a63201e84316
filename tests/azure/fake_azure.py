"""Azure ML's service and its storage, on loopback. It shows what the SDK sends, not that Azure accepts it."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from azure.core.credentials import AccessToken

from tests.azure.fake_runs import start_run
from tests.azure.fake_storage import KEY, SAS_TOKEN, SIGNED_BY_THE_SERVICE, FakeStorage

NAMES = {"subscription_id": "00000000-0000-0000-0000-000000000000", "resource_group": "lab", "workspace_name": "nlp"}
WORKSPACE = (
    "/subscriptions/{subscription_id}/resourceGroups/{resource_group}"
    "/providers/Microsoft.MachineLearningServices/workspaces/{workspace_name}"
).format(**NAMES)
AUDIENCE = "https://127.0.0.1/aml"
STORES = (
    "azureml://subscriptions/{subscription_id}/resourcegroups/{resource_group}/workspaces/{workspace_name}/datastores"
).format(**NAMES)
HANG_UP, LOSE_THE_ANSWER = "hang up", "lose the answer"
CONTAINERS = {"workspaceblobstore": "data", "workspaceartifactstore": "artifacts"}


class StubCredential:
    """The real ones probe a metadata address."""

    def get_token(self, *_, **__):
        parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, {"aud": AUDIENCE}))
        return AccessToken(".".join([*(part.decode().rstrip("=") for part in parts), ""]), 2**40)


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def authorization(self):
        return self.headers.get("Authorization", "")


def failure(status, code, message):
    return status, {"error": {"code": code, "message": message}}


class FakeAzure(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.resources = {}  # what was PUT, by its path in the workspace
        self.storage, self.runs = FakeStorage(), {}
        self.clusters = {}  # name: (VM size, most nodes)
        self.data_assets = {"corpus": "uri_file", "test": "uri_file"}
        self.refusals = {}  # by a part of a request's path: its answer
        self.final_status, self.error, self.log, self.model_files = "Completed", None, "", {}
        self.lists_outputs = self.names_a_winner = True
        self.deployment_error = None
        self.comparison = None  # what a pipeline's gate writes, if it runs
        self.trials_share_a_name = False  # Azure does not say whose name ${{name}} is in a sweep
        self.outage = lambda request: None  # gives a status for a request that fails, or HANG_UP or LOSE_THE_ANSWER
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def client_settings(self):
        addresses = ("resource_manager", "azure_portal", "active_directory", "registry_discovery_endpoint")
        metadata = dict.fromkeys(addresses, f"https://{self.host}/")
        metadata |= {"aml_resource_id": AUDIENCE, "storage_endpoint": "invalid"}
        cloud = {"cloud": f"fake-{self.server_port}", "cloud_metadata": metadata}
        return {**cloud, "show_progress": False}

    def created(self, kind):
        return [body["properties"] for path, body in self.resources.items() if path.startswith(f"/{kind}/")]

    def answer(self, request):
        if request.path.startswith("/storage/"):
            return self.storage.answer(request, request.path.removeprefix("/storage/"))
        if request.path == "/discovery":
            return 200, {"api": f"https://{self.host}"}
        prefix, found, path = request.path.partition(WORKSPACE)
        if not found:
            return failure(404, "ResourceNotFound", "The workspace was not found.")
        if refusal := next((answer for part, answer in self.refusals.items() if part in request.path), None):
            return refusal
        if prefix:
            return self.answer_history(path, json.loads(request.body or "{}"))
        if request.method == "PUT":
            return self.create(path, json.loads(request.body))
        return self.answer_workspace(path)

    def create(self, path, resource):
        name, properties = path.rpartition("/")[2], resource["properties"]
        if self.resources.get(path, {}).get("properties", {}).get("provisioningState") == "Failed":
            return failure(400, "BadRequest", "It failed during initial provisioning. Delete and re-create.")
        resource = self.resources[path] = resource | {"id": WORKSPACE + path, "name": name, "systemData": {}}
        if path.startswith("/jobs/"):
            self.runs |= {run.name: run for job in [start_run(name, properties, self)] for run in (job, *job.children)}
            studio = {"Studio": {"jobServiceType": "Studio", "endpoint": f"https://studio.invalid/runs/{name}"}}
            properties |= {"status": "Starting", "services": studio}
            if properties["jobType"] == "Command":
                logs = f"azureml://datastores/workspaceartifactstore/ExperimentRun/dcid.{name}"
                properties["outputs"]["default"] = {
                    "jobOutputType": "uri_folder",
                    "uri": logs,
                    "mode": "ReadWriteMount",
                }
        if path.startswith("/models/"):
            properties |= {"flavors": {}, "properties": {}}
        if "/deployments/" in path:
            properties |= {"scaleSettings": {"scaleType": "Default"}}
            properties["provisioningState"] = "Failed" if self.deployment_error else "Succeeded"
        if path.startswith("/onlineEndpoints/"):
            properties.setdefault("provisioningState", "Creating")
            traffic = properties.get("traffic") or {}
            if absent := [name for name in traffic if f"{path}/deployments/{name}" not in self.resources]:
                return failure(400, "UserError", f"No deployment {absent[0]} can take traffic.")
            properties |= {"scoringUri": f"https://{name}.invalid/score"}
            return 201, resource, {"Azure-AsyncOperation": f"https://{self.host}{WORKSPACE}/operations{path}"}
        return 201, resource

    def answer_workspace(self, path):
        match path.split("/")[1:]:
            case []:
                properties = {"discoveryUrl": f"https://{self.host}/discovery"}
                properties["mlFlowTrackingUri"] = f"azureml://{self.host}/mlflow/v1.0{WORKSPACE}"
                return 200, {"id": WORKSPACE, "name": "nlp", "location": "here", "properties": properties}
            case ["codes", _, "versions"]:
                return 200, {"value": []}
            case ["codes", *_, "startPendingUpload"]:
                address = f"https://{self.host}/storage/code"
                credential = {"credentialType": "SAS", "sasUri": f"{address}?{SIGNED_BY_THE_SERVICE}"}
                return 200, {"blobReferenceForConsumption": {"blobUri": address, "credential": credential}}
            case ["datastores"]:
                return 200, {"value": [self.datastore("workspaceblobstore")]}
            case ["datastores", name]:
                return 200, self.datastore(name)
            case ["datastores", _, "listSecrets"] if self.storage.access != "identity":
                by_key = self.storage.access == "key"
                return 200, {"secretsType": "AccountKey" if by_key else "Sas", "key": KEY, "sasToken": SAS_TOKEN}
            case ["computes"]:
                return 200, {"value": [self.cluster(name) for name in self.clusters]}
            case ["computes", name] if name in self.clusters:
                return 200, self.cluster(name)
            case ["data", name] if name in self.data_assets:
                return 200, {"name": name, "properties": {"dataType": self.data_assets[name], "latestVersion": "1"}}
            case ["data", name, "versions", _] if name in self.data_assets:
                properties = {"dataType": self.data_assets[name], "dataUri": f"{STORES}/lake/paths/{name}"}
                asset = {"id": f"{WORKSPACE}/data/{name}/versions/1", "name": "1", "systemData": {}}
                return 200, asset | {"properties": properties}
            case ["models" | "onlineEndpoints", _, "versions" | "deployments"]:
                if (found := self.below(path)) or path.startswith("/online"):
                    return 200, {"value": found}
            case ["operations", *_] if "/deployments/" in path and self.deployment_error:
                return 200, {
                    "status": "Failed",
                    "error": {"code": "ResourceNotReady", "message": self.deployment_error},
                }
            case ["onlineEndpoints", _] if path in self.resources:
                self.resources[path]["properties"]["provisioningState"] = "Succeeded"
            case ["operations", *_]:
                return 200, {"status": "Succeeded"}
            case ["onlineEndpoints", *_, "getLogs"]:
                return 200, {"content": "Worker exited with status 3"}
            case ["jobs", name] if path in self.resources:
                self.poll(self.runs[name], self.resources[path]["properties"])
        if path in self.resources:
            return 200, self.resources[path]
        return failure(404, "UserError", f"Not found: {path}")

    def below(self, path):
        return [body for other, body in self.resources.items() if other.startswith(f"{path}/")]

    def poll(self, run, job):
        run.advance(self.storage)
        job["status"] = run.status
        if job["jobType"] == "Sweep" and run.status == "Completed" and self.names_a_winner:
            job.setdefault("properties", {})["best_child_run_id"] = f"{run.name}_1"

    def datastore(self, name):
        kind = {"key": "AccountKey", "sas": "Sas", "identity": "None"}[self.storage.access]
        store = {"datastoreType": "AzureBlob", "accountName": "storage", "containerName": CONTAINERS[name]}
        store |= {"isDefault": name == "workspaceblobstore", "credentials": {"credentialsType": kind}}
        return {"id": f"{WORKSPACE}/datastores/{name}", "name": name, "properties": store}

    def cluster(self, name):
        size, most = self.clusters[name]
        settings = {"vmSize": size, "scaleSettings": {"minNodeCount": 0, "maxNodeCount": most}}
        properties = {"computeType": "AmlCompute", "properties": settings}
        return {"id": f"{WORKSPACE}/computes/{name}", "name": name, "location": "here", "properties": properties}

    def answer_history(self, path, body):
        match path.split("/")[1:]:
            case ["runs", name, "details"]:
                return 200, self.runs[name].details(self.host)
            case ["runs", name, "children"]:
                return 200, {"value": [child.summary() for child in self.runs[name].children]}
            case ["rundata"]:
                assets = self.runs[body["runId"]].assets() if self.lists_outputs else {}
                outputs = {name: {"assetId": asset, "type": kind} for name, (asset, kind, _) in assets.items()}
                return 200, {"runMetadata": {"outputs": outputs}}
            case [service, "batchGetResolvedUris"]:
                key, of_models = ("path", True) if service == "models" else ("uri", False)
                known = {
                    asset: {key: f"{STORES}/workspaceblobstore/paths/{place}", "type": kind}
                    for run in self.runs.values()
                    for asset, kind, place in run.assets().values()
                    if kind.endswith("Model") == of_models
                }
                return 200, {"values": {asset: known[asset] for asset in body["values"]}}
        return failure(404, "UserError", f"Not found: {path}")


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = re.sub("/+", "/", unquote(address.path))
        request = Request(self.command, path, parse_qs(address.query), self.headers, body)
        trouble = self.server.outage(request)
        if trouble == LOSE_THE_ANSWER:
            self.server.answer(request)
        if trouble in (HANG_UP, LOSE_THE_ANSWER):
            return
        answer = failure(trouble, "Unavailable", "Try again.") if trouble else self.server.answer(request)
        status, content, *headers = answer
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), [{"Content-Type": "application/json", **dict(*headers)}]
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = respond

    def log_message(self, *_):
        pass
