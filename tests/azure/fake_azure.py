"""Azure ML's service and its blob storage, on loopback. It shows what the SDK sends, not that Azure accepts it."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import requests
from azure.core.credentials import AccessToken
from azure.core.pipeline.transport import RequestsTransport

NAMES = {"subscription_id": "00000000-0000-0000-0000-000000000000", "resource_group": "lab", "workspace_name": "nlp"}
WORKSPACE = (
    "/subscriptions/{subscription_id}/resourceGroups/{resource_group}"
    "/providers/Microsoft.MachineLearningServices/workspaces/{workspace_name}"
).format(**NAMES)
AUDIENCE = "https://127.0.0.1/aml"
BLOB_HEADERS = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT", "x-ms-blob-type": "BlockBlob"}


class StubCredential:
    """The real ones probe a metadata address."""

    def get_token(self, *_, **__):
        parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, {"aud": AUDIENCE}))
        return AccessToken(".".join([*(part.decode().rstrip("=") for part in parts), ""]), 2**40)


class WithoutTls(requests.adapters.HTTPAdapter):
    """The SDK sends tokens to https addresses only."""

    def send(self, request, **settings):
        request.url = request.url.replace("https://", "http://", 1)
        return super().send(request, **settings)


def failure(status, code, message):
    return status, {"error": {"code": code, "message": message}}


class FakeAzure(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.resources = {}  # what was PUT, by its path in the workspace
        self.blobs = {}  # by container/name
        self.clusters = {}  # name: (VM size, most nodes)
        self.refusal = None  # the answer to a new job
        self.final_status, self.error, self.log, self.model_files = "Completed", None, "", {}
        self.polls = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def client_settings(self):
        session = requests.Session()
        session.trust_env = False
        session.mount("https://", WithoutTls())
        addresses = ("resource_manager", "azure_portal", "active_directory", "registry_discovery_endpoint")
        metadata = dict.fromkeys(addresses, f"https://{self.host}/")
        metadata |= {"aml_resource_id": AUDIENCE, "storage_endpoint": "invalid"}
        cloud = {"cloud": f"fake-{self.server_port}", "cloud_metadata": metadata}
        return {**cloud, "transport": RequestsTransport(session=session), "show_progress": False}

    def created(self, kind):
        return [body["properties"] for path, body in self.resources.items() if path.startswith(f"/{kind}/")]

    def uploaded(self, container):
        return {name.partition("/")[2]: data for name, data in self.blobs.items() if name.startswith(f"{container}/")}

    def answer(self, method, path, query, body):
        if path.startswith("/storage/"):
            return self.answer_storage(method, path.removeprefix("/storage/"), query, body)
        if path == "/discovery":
            return 200, {"api": f"https://{self.host}"}
        if path == "/log":
            return 200, self.log.encode()
        prefix, found, path = path.partition(WORKSPACE)
        if not found:
            return failure(404, "ResourceNotFound", "The workspace was not found.")
        if prefix:
            return self.answer_history(path)
        if method == "PUT":
            return self.create(path, json.loads(body))
        return self.answer_workspace(path)

    def create(self, path, resource):
        name = path.rpartition("/")[2]
        if path.startswith("/jobs/"):
            if self.refusal:
                return self.refusal
            studio = {"Studio": {"jobServiceType": "Studio", "endpoint": f"https://studio.invalid/runs/{name}"}}
            resource["properties"] |= {"status": "Starting", "services": studio}
            self.blobs |= {f"data/azureml/{name}/model/{file}": data for file, data in self.model_files.items()}
        self.resources[path] = resource | {"id": WORKSPACE + path, "name": name, "systemData": {}}
        return 201, self.resources[path]

    def answer_workspace(self, path):
        store = {"datastoreType": "AzureBlob", "accountName": "storage", "containerName": "data", "isDefault": True}
        store["credentials"] = {"credentialsType": "Sas"}
        datastore = {"id": f"{WORKSPACE}/datastores/workspaceblobstore", "name": "workspaceblobstore"}
        datastore["properties"] = store
        match path.split("/")[1:]:
            case []:
                properties = {"discoveryUrl": f"https://{self.host}/discovery"}
                properties["mlFlowTrackingUri"] = f"azureml://{self.host}/mlflow/v1.0{WORKSPACE}"
                return 200, {"id": WORKSPACE, "name": "nlp", "location": "here", "properties": properties}
            case ["codes", _, "versions"]:
                return 200, {"value": []}
            case ["codes", *_, "startPendingUpload"]:
                address = f"http://{self.host}/storage/code"
                credential = {"credentialType": "SAS", "sasUri": f"{address}?sig=x"}
                return 200, {"blobReferenceForConsumption": {"blobUri": address, "credential": credential}}
            case ["datastores"]:
                return 200, {"value": [datastore]}
            case ["datastores", _]:
                return 200, datastore
            case ["datastores", _, "listSecrets"]:
                return 200, {"secretsType": "Sas", "sasToken": "sig=x"}
            case ["computes"]:
                return 200, {"value": [self.cluster(name) for name in self.clusters]}
            case ["computes", name] if name in self.clusters:
                return 200, self.cluster(name)
            case ["jobs", _] if path in self.resources:
                self.resources[path]["properties"]["status"] = self.final_status
        if path in self.resources:
            return 200, self.resources[path]
        return failure(404, "UserError", f"Not found: {path}")

    def cluster(self, name):
        size, most = self.clusters[name]
        settings = {"vmSize": size, "scaleSettings": {"minNodeCount": 0, "maxNodeCount": most}}
        properties = {"computeType": "AmlCompute", "properties": settings}
        return {"id": f"{WORKSPACE}/computes/{name}", "name": name, "location": "here", "properties": properties}

    def answer_history(self, path):
        if path.endswith("/rundata"):
            return 200, {"runMetadata": {"outputs": {}}}
        self.polls += 1
        details = {"status": "Running" if self.polls == 1 else self.final_status}
        details["logFiles"] = {"user_logs/std_log_process_0.txt": f"https://{self.host}/log"}
        return 200, details | ({"error": {"error": {"message": self.error}}} if self.error else {})

    def answer_storage(self, method, name, query, body):
        if method == "PUT":
            if "comp" not in query:
                self.blobs[name] = body
            return 200 if "comp" in query else 201, b"", BLOB_HEADERS
        if query.get("comp") == ["list"]:
            found = (blob for blob in self.uploaded(name) if blob.startswith(query["prefix"][0]))
            properties = "<Properties><BlobType>BlockBlob</BlobType></Properties>"
            listing = "".join(f"<Blob><Name>{escape(blob)}</Name>{properties}</Blob>" for blob in found)
            xml = f'<EnumerationResults ContainerName="{name}"><Blobs>{listing}</Blobs></EnumerationResults>'
            return 200, xml.encode(), {"Content-Type": "application/xml"}
        if name not in self.blobs:
            return 404, b"", {"x-ms-error-code": "BlobNotFound"}
        size = len(self.blobs[name])
        extent = {"Content-Range": f"bytes 0-{size - 1}/{size}"}
        return 206 if method == "GET" else 200, self.blobs[name], BLOB_HEADERS | extent


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = re.sub("/+", "/", unquote(address.path))
        status, content, *headers = self.server.answer(self.command, path, parse_qs(address.query), body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), [{"Content-Type": "application/json"}]
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
