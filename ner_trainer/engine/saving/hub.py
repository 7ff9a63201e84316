"""--push_to_hub: a repository that is proved writable before training, and gets the model after it."""

import os

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from ner_trainer import __version__
from ner_trainer.config import REHEARSING, TrainConfig, hub_repo_name
from ner_trainer.console import log
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.saving.output_dir import OutputDir
from ner_trainer.engine.saving.record import RunRecord
from ner_trainer.errors import InputError, TrainingError, first_line
from ner_trainer.storage import MODEL_FILE

LOG_IN = "Set HF_TOKEN to a token that may write, or run `hf auth login`"


def prepare_repo(config: TrainConfig) -> str | None:
    """On rank 0. Returns OWNER/NAME, or None if nothing is to be uploaded."""
    if not config.push_to_hub:
        if config.hub_model_id:
            log.warning(f"Nothing is uploaded to {config.hub_model_id} without --push_to_hub.")
        return None
    if os.environ.get(REHEARSING):
        log.info("This is a rehearsal, so it skips the upload to the hub.")
        return None
    if not get_token():
        raise InputError(f"--push_to_hub needs a token, and there is none. {LOG_IN}.")
    api, name, private = HfApi(), hub_repo_name(config), config.hub_private_repo is not False
    try:
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)  # `exist_ok` passes any repository that can be read
        is_exposed = private and not api.model_info(repo_id).private
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
        cause = f"--push_to_hub cannot write to {name} ({_cause(error)})"
        if status >= 500 or status == 429:
            raise TrainingError(f"{cause}. Try again later, or train without it and add it afterwards.") from error
        fix = f"{LOG_IN}, or pass another --hub_model_id" if status else "Check the connection, or drop the option"
        raise InputError(f"{cause}. {fix}.") from error
    if is_exposed:
        raise InputError(
            f"{repo_id} exists and is public, and a model can give away text that it was trained on. Make it private "
            "in its settings, or pass another --hub_model_id. To publish the model, pass --hub_private_repo false."
        )
    visibility = "private" if private else "not kept private"
    log.info(f"The finished model will be uploaded to {api.endpoint}/{repo_id} ({visibility}).")
    return repo_id


def push_model(repo_id: str, config: TrainConfig, cluster: Cluster) -> None:
    """Call this on every rank. Rank 0 uploads, and the others wait however long that takes."""
    cluster.patiently(lambda: _upload(repo_id, OutputDir(config)) if cluster.is_main else None)


def _upload(repo_id: str, output: OutputDir) -> None:
    """Upload in one commit, so that the hub never holds half a model."""
    files = RunRecord(output.root).shared_model()
    api = HfApi()
    log.info(f"Uploading {output.model} to {repo_id}.")
    try:
        there = [file.rfilename for file in api.model_info(repo_id).siblings or ()]
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        api.create_commit(repo_id, additions, commit_message=f"Train with ner_trainer {__version__}")
    except Exception as error:
        command = "The same command" + ", without --overwrite_output_dir," * output.config.overwrite_output_dir
        raise TrainingError(
            f"The upload to {repo_id} failed ({_cause(error)}). The model is safe in {output.model}. "
            f"{command} tries the upload again, and trains no more."
        ) from error
    log.info(f"Uploaded the model to {api.endpoint}/{repo_id}")
    if others := [name for name in there if name not in files and MODEL_FILE.fullmatch(name)]:
        log.warning(
            f"{repo_id} still has files of an earlier model, which may load with this one: {', '.join(others)}. "
            "Delete them there."
        )


def _cause(error: BaseException) -> str:
    """The hub's own words. The library's first line may be only a request's id, or the name of a file."""
    found: BaseException | None = error
    while found and not (isinstance(found, HfHubHTTPError) and found.server_message):
        found = found.__cause__
    if isinstance(found, HfHubHTTPError):
        return f"{found.response.status_code}: {' '.join(str(found.server_message).split()).rstrip('.')}"
    return first_line(error).rstrip(".")
