"""How an encoder's output becomes an embedding, in the files that sentence-transformers reads and writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from ner_trainer.config import Pooling
from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line
from ner_trainer.storage import json_bytes

# Each pooling's name in newer files, and its flag in the older files, which all versions read.
NAMES: dict[Pooling, tuple[str, str]] = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}


@dataclass(frozen=True)
class Pipeline:
    pooling: Pooling
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False

    def save(self, folder: Path, width: int) -> None:
        steps = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.normalize else {})
        flags = {flag: pooling == self.pooling for pooling, (_, flag) in NAMES.items()}
        files = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (path, kind) in enumerate(steps.items())
            ],
            "sentence_bert_config.json": {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(json_bytes(content))


def has_pipeline(name: str) -> bool:
    return _read(name, "modules.json") is not None


def load_pipeline(name: str, config: PreTrainedConfig, pooling: Pooling | None = None) -> Pipeline:
    """The model's own, if it has one. `pooling` overrules it, and then drops the steps that cannot be trained here."""
    if (modules := _read(name, "modules.json")) is None:
        if not pooling and not Path(name).is_dir() and try_to_load_from_cache(name, "modules.json") is None:
            log.warning(f"The hub could not be asked whether {name} has a pooling of its own. If so, pass --pooling.")
        is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
        if is_decoder and pooling == "first":
            raise InputError(f"The first subword of a {config.model_type} model sees no other. Pass --pooling last.")
        return Pipeline(pooling or ("last" if is_decoder else "mean"))
    steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    settings = _read(name, f"{steps.get('Pooling')}/config.json") or {}
    stated = settings.get("pooling_mode") or [key for key, on in settings.items() if on and "pooling_mode_" in key]
    modes = [stated] if isinstance(stated, str) else stated
    own = next((ours for ours, theirs in NAMES.items() if len(modes) == 1 and modes[0] in theirs), None)
    unknown = [f"a {kind} step" for kind in steps if kind not in ("Transformer", "Pooling", "Normalize")]
    unknown += [] if own else [f"the pooling {' with '.join(modes) or 'unstated'}"]
    if prompt := (_read(name, "config_sentence_transformers.json") or {}).get("default_prompt_name"):
        unknown.append(f"the default prompt {prompt}")
    if unknown and not pooling:
        raise InputError(
            f"{name} has {' and '.join(unknown)}, which ner_trainer does not do. To train its encoder without that, "
            "pass --pooling mean, first or last."
        )
    if unknown:
        log.warning(f"{name} has {' and '.join(unknown)}, which --pooling replaces.")
    text = _read(name, "sentence_bert_config.json") or {}
    return Pipeline(
        pooling or own or "mean", "Normalize" in steps, text.get("max_seq_length"), bool(text.get("do_lower_case"))
    )


def _read(model: str, file: str) -> Any:
    try:
        path = Path(model, file) if Path(model).is_dir() else Path(hf_hub_download(model, file))
        return json.loads(path.read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return None
    except (ValueError, HfHubHTTPError) as error:
        raise InputError(f"Cannot read {file} of {model}: {first_line(error)}. Fetch the model again.") from None
