"""The model card, and --push_to_hub: a repository is proved writable before training, and gets the model after it.

The upload is tested through Git LFS only, and the real hub prefers Xet.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from ner_trainer import __version__
from ner_trainer.config import REHEARSING, TrainConfig, hub_repo_name, options_in
from ner_trainer.console import format_score, log
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.run_dir import OutputDir, RunRecord
from ner_trainer.engine.task import Scores, Task, as_code, examples_of, options_used
from ner_trainer.errors import InputError, TrainingError, first_line
from ner_trainer.runtime.pretrained import pinned_commit
from ner_trainer.storage import MODEL_FILE

LOGIN_ADVICE = "Set HF_TOKEN to a token that may write, or run `hf auth login`"


def model_card(task: Task, config: TrainConfig, batch_size: int, scores: dict[str, Scores]) -> str:
    """Build the README.md that is saved with a model: what it is, how to load it, its scores, data and settings."""
    (purpose, usage, metadata), splits = task.card, {split: examples_of(task, split) for split in task.splits}
    base = str(config.model_name_or_path)
    if Path(base).is_dir():
        base = Path(base).resolve().name  # a local path is nobody else's business
    else:
        metadata = {**metadata, "base_model": base}
    parts = [
        f"---\n{yaml.safe_dump({**metadata, 'tags': ['ner_trainer']})}---",
        f"# {as_code(base)}, fine-tuned",
        f"Trained with ner_trainer {__version__} to {purpose}.",
    ]
    if commit := pinned_commit(str(config.model_name_or_path)):
        parts.append(f"It started from commit `{commit}` of that model.")
    if usage:
        parts.append(f"## Use\n\n{usage.strip()}")
    if scores:
        names = [name for name, value in next(iter(scores.values())).items() if not isinstance(value, dict | list)]
        names = [name for name in names if name not in ("seen_in_training", "unseen")]
        unseen = {f"{split}, unseen": found["unseen"] for split, found in scores.items() if found.get("unseen")}
        rows = (
            [split, *(format_score(found.get(name)) for name in names)] for split, found in (scores | unseen).items()
        )
        parts.append("## Scores\n\n" + _markdown_table(["Data", *names], rows))
        counts = {split: found["seen_in_training"] for split, found in scores.items() if "seen_in_training" in found}
        if counts:
            listing = ", ".join(f"{split} {'unknown' if n is None else format_score(n)}" for split, n in counts.items())
            parts.append(f"Records that this model, its starting model or its teacher trained on: {listing}.")
    # The card travels with the model, and a file's name may say whom its text is about.
    data = ([split, len(found.sizes), found.content_hash] for split, found in splits.items())
    parts.append("## Data\n\n" + _markdown_table(["Split", "Examples", "SHA-256 of the content"], data))
    options = options_in(config, "training") | {"model_name_or_path": base, "batch_size": batch_size}
    used = options_used(task, config, options | {"max_length": task.max_length})
    settings = ([name, as_code(value)] for name, value in used.items())
    parts.append("## Settings\n\n" + _markdown_table(["Option", "Value"], settings))
    return "\n\n".join(parts) + "\n"


def _markdown_table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def prepare_repo(config: TrainConfig) -> str | None:
    """Create the repository, and check that it is writable and as private as was asked. Call this on rank 0.

    Return OWNER/NAME, or None if nothing is to be uploaded.
    """
    if not config.push_to_hub:
        if config.hub_model_id:
            log.warning(f"Nothing is uploaded to {config.hub_model_id} without --push_to_hub.")
        return None
    if os.environ.get(REHEARSING):
        log.info("This is a rehearsal, so it skips the upload to the hub.")
        return None
    if not get_token():
        raise InputError(f"--push_to_hub needs a token, and there is none. {LOGIN_ADVICE}.")
    api, name, private = HfApi(), hub_repo_name(config), config.hub_private_repo is not False
    try:
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)  # `exist_ok` passes any repository that can be read
        is_exposed = private and not api.model_info(repo_id).private
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
        cause = f"--push_to_hub cannot write to {name} ({_describe_error(error)})"
        if status >= 500 or status == 429:
            raise TrainingError(f"{cause}. Try again later, or train without it and add it afterwards.") from error
        fix = (
            f"{LOGIN_ADVICE}, or pass another --hub_model_id" if status else "Check the connection, or drop the option"
        )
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
    """Upload the run's model from rank 0. Call this on every rank: the others wait however long that takes."""
    cluster.with_heartbeat(lambda: _upload(repo_id, OutputDir(config)) if cluster.is_main else None)


def _upload(repo_id: str, output: OutputDir) -> None:
    """Upload the model in one commit, so that the hub never holds half of it."""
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
            f"The upload to {repo_id} failed ({_describe_error(error)}). The model is safe in {output.model}. "
            f"{command} tries the upload again, and trains no more."
        ) from error
    log.info(f"Uploaded the model to {api.endpoint}/{repo_id}")
    if others := [name for name in there if name not in files and MODEL_FILE.fullmatch(name)]:
        log.warning(
            f"{repo_id} still has files of an earlier model, which may load with this one: {', '.join(others)}. "
            "Delete them there."
        )


def _describe_error(error: BaseException) -> str:
    """Return the hub's own words for an error. The library's first line may be only a request's id or a file name."""
    found: BaseException | None = error
    while found and not (isinstance(found, HfHubHTTPError) and found.server_message):
        found = found.__cause__
    if isinstance(found, HfHubHTTPError):
        return f"{found.response.status_code}: {' '.join(str(found.server_message).split()).rstrip('.')}"
    return first_line(error).rstrip(".")
