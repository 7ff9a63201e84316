"""A storage account that takes only its datastore's kind of credential, and addresses that the service has signed."""

import base64
from xml.sax.saxutils import escape

KEY = base64.b64encode(b"the account's key").decode()
SAS_TOKEN, SIGNED_BY_THE_SERVICE = "sv=2026-02-06&sp=rwl&sig=datastore", "sig=service"
BLOB_HEADERS = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT", "x-ms-blob-type": "BlockBlob"}


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>This request is not authorized.</Message></Error>"
    return status, body.encode(), {"x-ms-error-code": code, "Content-Type": "application/xml"}


class FakeStorage:
    def __init__(self):
        self.blobs = {}  # by container/name
        self.access = "sas"  # or key, or identity
        self.closed = {}  # container: the code of its 403

    def holds(self, container):
        return {name.partition("/")[2]: data for name, data in self.blobs.items() if name.startswith(f"{container}/")}

    def answer(self, request, name):
        container = name.partition("/")[0]
        if container in self.closed:
            return refusal(403, self.closed[container])
        if not self.is_authorized(request):
            by_key = self.access == "identity" and ("sig" in request.query or "SharedKey" in request.authorization)
            return refusal(403, "KeyBasedAuthenticationNotPermitted" if by_key else "AuthenticationFailed")
        if request.method == "PUT":
            if "comp" not in request.query:
                self.blobs[name] = request.body
            return 200 if "comp" in request.query else 201, b"", BLOB_HEADERS
        if request.query.get("comp") == ["list"]:
            found = (blob for blob in self.holds(name) if blob.startswith(request.query["prefix"][0]))
            properties = "<Properties><BlobType>BlockBlob</BlobType></Properties>"
            listing = "".join(f"<Blob><Name>{escape(blob)}</Name>{properties}</Blob>" for blob in found)
            xml = f'<EnumerationResults ContainerName="{name}"><Blobs>{listing}</Blobs></EnumerationResults>'
            return 200, xml.encode(), {"Content-Type": "application/xml"}
        if name not in self.blobs:
            return refusal(404, "BlobNotFound")
        size = len(self.blobs[name])
        if "x-ms-range" not in request.headers:
            return 200, self.blobs[name], BLOB_HEADERS
        return 206, self.blobs[name], BLOB_HEADERS | {"Content-Range": f"bytes 0-{size - 1}/{size}"}

    def is_authorized(self, request):
        signature = request.query.get("sig")
        by_access = {
            "key": request.authorization.startswith("SharedKey "),
            "sas": signature == ["datastore"],
            "identity": request.authorization.startswith("Bearer "),
        }
        return signature == ["service"] or by_access[self.access]
