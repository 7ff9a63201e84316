"""The scoring script of an endpoint. Azure's inference server calls `init` once in each worker, then `run`."""

import os
import sys
from pathlib import Path
from typing import Any

from azureml_inference_server_http.api.aml_request import rawhttp
from azureml_inference_server_http.api.aml_response import AMLResponse

# The server does not put this folder on the path, and the copy of ner_trainer lies in it.
sys.path.insert(0, str(Path(__file__).parent))

from ner_trainer.errors import InputError
from ner_trainer.manifest import find_model
from ner_trainer.serving.answering import Limits, read_query

LIMITS = Limits.from_variables(os.environ)
answerer: Any = None


def init() -> None:
    """Load the deployment's model into this worker."""
    global answerer
    if (workers := int(os.environ.get("WORKER_COUNT", 1))) > 1:  # each would otherwise start a thread on every core
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
    from ner_trainer.serving.answering import load_for_serving

    answerer = load_for_serving(str(find_model(Path(os.environ["AZUREML_MODEL_DIR"]))))


# Raw, so that a body is measured as it arrives, and read whatever its content type.
@rawhttp  # type: ignore[untyped-decorator]
def run(request: Any) -> Any:
    """Answer one request, or refuse it with status 400 and the cause."""
    try:
        query = read_query(request.stream, LIMITS, answerer.columns)
    except InputError as error:
        return AMLResponse({"message": str(error)}, 400, json_str=True)
    answers = answerer(query.texts, query.partners)
    return answers[0] if query.is_single else answers
