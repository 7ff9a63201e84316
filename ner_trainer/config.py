"""TrainConfig, the one list of options. The flags, config files, keywords and the options page all derive from it."""

import difflib
import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from ner_trainer.errors import InputError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Precision = Literal["no", "fp16", "bf16"]
Sharding = Literal["none", "optimizer", "fsdp", "zero2", "zero3"]
Pooling = Literal["mean", "first", "last"]
OnOverlap = Literal["error", "longest", "keep"]
MissingTypes = Literal["auto", "unknown", "absent"]
MissingLabels = Literal["error", "unknown", "absent"]
Requirement = Literal["better", "no_worse"]  # this and the next are for `compare`
Metric = Literal["f1", "precision", "recall"]

ALIASES = {"data_dir": "train_file", "epochs": "num_train_epochs"}
DEFAULT_BATCH_SIZE = 32
DEFAULT_PER_DEVICE_BATCH_SIZE = 8  # as in transformers' scripts
DEFAULT_EPOCHS, MIN_STEPS, MAX_EPOCHS = 3, 300, 30
MAX_VALIDATIONS = 6
DEFAULT_CONTEXT = 64  # as in FLERT
DEFAULT_TARGET_LENGTH = 128  # as in transformers' scripts
DEFAULT_ENCODER = "FacebookAI/roberta-base"
MULTILINGUAL_ENCODER = "FacebookAI/xlm-roberta-base"  # takes the place of that default for text that is not English
NO_RUN = "none"  # as --split_from
COLUMN_OPTIONS = ("text_column_name", "label_column_name")
RAW_TEXT_OPTIONS = ("unlabelled_file", "unlabelled_format", "unlabelled_encoding", "unlabelled_column_name")
HOW_TO_GET_VALIDATION = (
    "Label every entity in 100 or more sentences, taken at random from your text, and pass them as --validation_file"
)
INCOMPLETE_LABEL_OPTIONS = ("missing_types", "missing_labels", "keep_types", "partial_file", "terms")
NER_OPTIONS = (
    *("label_names", "label_map", "corrections", "head", "context", "augment", "teacher"),
    *RAW_TEXT_OPTIONS,
    *INCOMPLETE_LABEL_OPTIONS,
)
GENERATION_OPTIONS = ("source_prefix", "max_source_length", "max_target_length", "num_beams")
RUNNING_OPTIONS = ("max_length", "mixed_precision", "use_cpu")  # of every command that runs a saved model
# How `azure rehearse` keeps a run short, whatever script calls `train`.
REHEARSAL_VARIABLES = {name: f"NER_TRAINER_{name.upper()}" for name in ("max_train_steps", "checkpointing_steps")}
OBJECTIVE_PREFIX = "best_validation"  # a sweep's trial logs its kept model's scores under this, once
REHEARSING = "NER_TRAINER_REHEARSAL"  # set in every rehearsed process, which must upload nothing


class TaskEntry(NamedTuple):
    """What the options need to know of a task, without importing it."""

    purpose: str
    record: str  # what its data is made of: a key of KINDS in data/read.py
    options: tuple[str, ...]  # those that no other task takes
    default_model: str = DEFAULT_ENCODER


class _DefaultModel(str):
    """The default model's name. The task and the text may replace it, but not the same name from the user."""

    def __deepcopy__(self, memo: object) -> str:
        """Give `asdict` plain text, which YAML can write."""
        return str(self)


# The one table of tasks. Each has a folder of its name in tasks/.
TASKS = {
    "ner": TaskEntry("tags entities", "sentence", NER_OPTIONS),
    "pairs": TaskEntry("embeds sentence pairs", "pair", ("score_range", "pooling", "normalize", "temperature")),
    "text2text": TaskEntry("writes one text from another", "example", GENERATION_OPTIONS, "google/flan-t5-base"),
}
DEFAULT_TASK = "ner"

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[tuple(TASKS)]

# What a resume holds fixed: "data" options through a hash of what they read, "training" options by value.
Group = Literal["data", "training", "output", "hardware"]


def option(default: T, group: Group, help: str, **bounds: float) -> T:
    """Declare an option. `bounds` may hold `least`, `above` and `below`."""
    return field(default=default, metadata={"group": group, "help": help, **bounds})


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """All the options of a run. Invalid values are refused on construction."""

    train_file: PathLike | Sequence[PathLike] | None = option(
        None, "data", "A file, folder or glob of labelled sentences to train on. Repeat it for more."
    )
    validation_file: PathLike | None = option(None, "data", "Sentences that choose the best model.")
    test_file: PathLike | None = option(None, "data", "Sentences on which the best model is scored, once.")
    dataset_name: str | None = option(None, "data", "A data set on the Hugging Face hub, in place of train_file.")
    dataset_config_name: str | None = option(None, "data", "Which configuration of that data set.")
    format: str | None = option(None, "data", "The files' format, as in conll, csv or brat. Default: told by content.")
    encoding: str | None = option(None, "data", "The files' encoding, as in utf-8 or cp1252. Default: detected.")
    text_column_name: str | None = option(None, "data", "The column of words: a name or a number. Default: found.")
    label_column_name: str | None = option(
        None, "data", "The column of tags: a name or a number, or a list of layers. Default: found."
    )
    label_names: str | None = option(
        None, "data", "What integer tags stand for, from 0 up: O,B-PER,I-PER or a file with a name a line."
    )
    label_map: str | None = option(
        None, "data", "Types to rename, merge or drop as they are read: PERSON=PER,MISC=O, where O drops one."
    )
    on_bad_rows: Literal["error", "skip"] = option("error", "data", "skip: leave out faulty sentences, and say which.")
    on_overlap: OnOverlap = option(
        "error", "data", "Of spans that overlap, keep the longest, or keep all, as a span head does in place of error."
    )
    missing_types: MissingTypes = option(
        "auto", "data",
        "A type that a file lacks is unknown there, or absent; auto: unknown where chance does not explain the lack.",
    )  # fmt: skip
    missing_labels: MissingLabels = option(
        "error", "data",
        "Long stretches without a label, at the ends of files or documents, are unknown, or their entities are absent.",
    )  # fmt: skip
    corrections: PathLike | Sequence[PathLike] | None = option(
        None, "data", "NER: the right labels of some texts, as the review page saves them. Repeat it for more."
    )
    holdout_fraction: float = option(
        0.1, "data", "With training data alone, the share held out for validation, and again for test.",
        least=0, below=0.5,
    )  # fmt: skip
    split_seed: int = option(42, "data", "Decides what is held out, and the folds of crossval.", least=0, below=2**32)
    split_from: PathLike | None = option(
        None, "data",
        "An earlier run, whose held-out and training text keeps its side; or none. Default: the run of the starting "
        "model or the teacher.",
    )  # fmt: skip
    teacher: PathLike | None = option(None, "data", "NER: a trained model whose scores for unlabelled_file are learnt.")
    keep_types: bool | None = option(
        None, "data", "NER: the starting model fills in its own types where the data lacks them. false: drop them."
    )
    partial_file: PathLike | Sequence[PathLike] | None = option(
        None, "data", "NER: sentences whose entities are right, and whose other words are unknown. Repeat it for more."
    )
    terms: PathLike | Sequence[PathLike] | None = option(
        None, "data", "NER: a table of name,type or pattern,type, whose matches are entities. Repeat it for more."
    )
    unlabelled_file: PathLike | None = option(
        None, "data", "Raw text for the teacher or the terms to label: whatever predict reads."
    )
    unlabelled_format: str | None = option(None, "data", "Its format, as predict's --format. Default: told by content.")
    unlabelled_encoding: str | None = option(None, "data", "Its encoding. Default: detected.")
    unlabelled_column_name: str | None = option(None, "data", "Its column of texts. Default: found.")

    task: TaskName = option(
        DEFAULT_TASK,
        "training",
        "; ".join(f"{name}: a model that {task.purpose}" for name, task in TASKS.items()) + ".",
    )
    model_name_or_path: PathLike = option(
        _DefaultModel(DEFAULT_ENCODER), "training",
        f"A model on the hub, or a folder. For text that is not English the default is {MULTILINGUAL_ENCODER}, and for "
        f"text2text {TASKS['text2text'].default_model}.",
    )  # fmt: skip
    max_length: int | None = option(
        None, "training", "Subwords in a window; longer inputs are split. Default: the model's limit, up to 512.",
        least=8,
    )  # fmt: skip
    head: Literal["tags", "spans"] | None = option(
        None, "training", "NER: tags, one a word; or spans, which may overlap. Default: the model's own, else tags."
    )
    context: int | bool = option(
        0, "training", f"NER: subwords of the neighbouring sentences shown on each side; true: {DEFAULT_CONTEXT}.",
        least=0,
    )  # fmt: skip
    augment: Literal["casing"] | None = option(
        None, "training", "NER: casing shows some of each epoch's examples in lower case, and some in upper case."
    )
    score_range: str | None = option(
        None, "training", "Pairs: the lowest and the highest possible score, as in 0,5. Default: told from the data."
    )
    pooling: Pooling | None = option(
        None, "training", "Pairs: the subwords that make an embedding. Default: the model's own, else mean."
    )
    normalize: bool | None = option(None, "training", "Pairs: give embeddings length 1. Default: as the model does.")
    temperature: float = option(0.05, "training", "Pairs without scores: what cosines are divided by.", above=0)
    source_prefix: str | None = option(None, "training", "Text to text: put before every source, as in 'summarize: '.")
    max_source_length: int | None = option(
        None, "training", "Text to text: subwords kept of a source. Default: max_length.", least=8
    )
    max_target_length: int | None = option(
        None, "training", f"Text to text: subwords kept of a target, and generated. Default: {DEFAULT_TARGET_LENGTH}.",
        least=2,
    )  # fmt: skip
    num_beams: int | None = option(None, "training", "Text to text: beams in generation. Default: 1.", least=1)
    num_train_epochs: float | None = option(
        None, "training",
        f"Passes over the data. Default: {DEFAULT_EPOCHS}, or enough for {MIN_STEPS} steps, doubled for partial "
        f"labels; at most {MAX_EPOCHS}.",
        above=0,
    )  # fmt: skip
    max_train_steps: int | None = option(None, "training", "Optimizer steps, in place of num_train_epochs.", least=1)
    batch_size: int | None = option(
        None, "training", f"Examples in one step over all processes. Default: {DEFAULT_BATCH_SIZE}.", least=1
    )
    per_device_train_batch_size: int | None = option(
        None, "training", "Sets batch_size once, to this x gradient_accumulation_steps x processes.", least=1
    )
    gradient_accumulation_steps: int | None = option(None, "training", "See per_device_train_batch_size.", least=1)
    optim: Literal["adamw", "sgd"] = option("adamw", "training", "The optimizer.")
    learning_rate: float | None = option(
        None, "training", "The peak rate. Default: by the model's size, 5e-5 for a base model.", above=0
    )
    head_lr_multiplier: float = option(
        1.0, "training", "Under AdamW, the head learns this many times as fast as it would.", above=0
    )
    layer_lr_decay: float | None = option(
        None, "training", "Each layer learns this many times as fast as the one above. Default: by the model's size.",
        above=0,
    )  # fmt: skip
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = option(
        "linear", "training", "How the learning rate decays after the warm-up."
    )
    warmup_ratio: float = option(0.1, "training", "The share of steps that warm up.", least=0, below=1)
    num_warmup_steps: int | None = option(None, "training", "Warm-up steps, in place of warmup_ratio.", least=0)
    weight_decay: float = option(0.01, "training", "Applied to matrices, not to biases or norms.", least=0)
    max_grad_norm: float = option(1.0, "training", "Clip the gradient to this norm; 0 turns clipping off.", least=0)
    dropout: float | None = option(None, "training", "Every dropout rate. Default: the model's own.", least=0, below=1)
    lora_rank: int | None = option(None, "training", "Train LoRA adapters of this rank, merged on save.", least=1)
    eval_steps: int | None = option(
        None, "training",
        f"Validate every N steps. Default: every epoch, or {MAX_VALIDATIONS} times at most in the default epochs.",
        least=1,
    )  # fmt: skip
    early_stopping_patience: int | None = option(
        None, "training", "Stop after this many validations without a better score.", least=1
    )
    seed: int = option(42, "training", "Decides the order, new weights and dropout.", least=0, below=2**32)

    output_dir: PathLike = option("outputs", "output", "Where the model, the scores and the options go.")
    overwrite_output_dir: bool = option(False, "output", "Delete the run that output_dir holds, and start again.")
    checkpoint_dir: PathLike | None = option(None, "output", "Where checkpoints go. Default: output_dir/checkpoints.")
    checkpointing_minutes: float = option(10.0, "output", "Save a checkpoint this often; 0 turns that off.", least=0)
    checkpointing_steps: int | None = option(None, "output", "Also save a checkpoint every N steps.", least=1)
    report_to: str = option(
        "auto", "output", "Accelerate's trackers, comma-separated, or none; auto: mlflow in an MLflow run or job."
    )
    mlflow_run_id: str | None = option(
        None, "output", "The MLflow run to log to. Default: the active one, or the job's."
    )
    save_total_limit: int = option(2, "output", "How many checkpoints to keep.", least=1)
    push_to_hub: bool = option(False, "output", "Upload the finished model to the Hugging Face hub.")
    hub_model_id: str | None = option(
        None, "output", "Its repository there: NAME or OWNER/NAME. Default: the name of output_dir, in your account."
    )
    hub_private_repo: bool | None = option(
        None, "output", "Keep that repository private, which is the default. false: publish the model."
    )

    max_tokens: int | Literal["auto"] = option(
        "auto", "hardware", "Subwords that a process holds in memory at once; auto: from the free memory.", least=1
    )
    mixed_precision: Precision | Literal["auto"] = option(
        "auto", "hardware", "auto: bf16 where the hardware has it, fp16 on T4 and V100, else no (fp32)."
    )
    packing: bool = option(True, "hardware", "Put several sentences in a row, where that gives the same logits.")
    pad_to_max_length: bool = option(False, "hardware", "Pad every row to max_length. Slow, but of one shape.")
    gradient_checkpointing: bool = option(False, "hardware", "Recompute activations: less memory, more time.")
    torch_compile: bool | None = option(
        None, "hardware", "Compile the model's layers, with CUDA graphs on a GPU. Default: as the launch config says."
    )
    sharding: Sharding | Literal["auto"] = option(
        "auto", "hardware", "What to split over the processes; auto: what the launch config says, else none."
    )
    use_cpu: bool = option(False, "hardware", "Train on the CPU even where there is a GPU.")
    ddp_backend: Literal["auto", "nccl", "gloo"] = option(
        "auto", "hardware", "How processes talk; auto: nccl where it can serve every GPU, else gloo."
    )
    ddp_comm_hook: Precision = option(
        "no", "hardware", "Send gradients between processes in 16 bits: half the traffic, and more rounding."
    )
    ddp_timeout: int = option(1800, "hardware", "Seconds to wait for another process before failing.", least=1)

    def __post_init__(self) -> None:
        """Check each option's value, and refuse options that contradict each other."""
        for declared in fields(self):
            object.__setattr__(self, declared.name, checked(declared, getattr(self, declared.name)))
        if not self.states_model:
            object.__setattr__(self, "model_name_or_path", _DefaultModel(TASKS[self.task].default_model))
        if isinstance(self.context, bool):
            object.__setattr__(self, "context", DEFAULT_CONTEXT * self.context)
        for name, task in foreign_options(self).items():
            if getattr(self, name) != getattr(TrainConfig, name):
                raise InputError(f"--{name} is for --task {task}, not {self.task}. Drop it, or change the task.")
        for name in ("encoding", "unlabelled_encoding"):
            try:
                "".encode(getattr(self, name) or "utf-8")
            except (LookupError, ValueError):
                raise InputError(
                    f"--{name} cannot be {getattr(self, name)!r}. It takes a name such as utf-8 or cp1252."
                ) from None
        parse_label_map(self.label_map)
        if self.push_to_hub:
            hub_repo_name(self)
        if self.train_file and self.dataset_name:
            raise InputError("Both --train_file and --dataset_name are given. Pass one of them.")
        for name in ("teacher", *RAW_TEXT_OPTIONS):
            if getattr(self, name) and not self.unlabelled_file:
                raise InputError(f"--{name} needs --unlabelled_file. Add it, or drop the option.")
        if self.unlabelled_file and not (self.teacher or self.terms):
            raise InputError("--unlabelled_file needs --teacher or --terms to label it. Add one, or drop the option.")
        for name in ("keep_types", "partial_file", "terms") if self.teacher else ():
            if getattr(self, name):
                raise InputError(f"--{name} does not go with --teacher. Train the teacher with it, and then distil.")
        if self.dataset_config_name and not self.dataset_name:
            raise InputError("--dataset_config_name needs --dataset_name. Add it, or drop the option.")
        if self.batch_size and (self.per_device_train_batch_size or self.gradient_accumulation_steps):
            raise InputError(
                "--batch_size already counts the examples of one step over all processes, and accumulation is "
                "automatic. Drop --per_device_train_batch_size and --gradient_accumulation_steps, or drop --batch_size."
            )

    @property
    def train_files(self) -> list[str]:
        """List the files, folders and globs that --train_file names."""
        return list_paths(self.train_file)

    @property
    def has_further_text(self) -> bool:
        """Tell whether any option asks to train on text that is in none of the splits."""
        return bool(self.unlabelled_file or self.partial_file or self.terms)

    @property
    def states_model(self) -> bool:
        """Tell whether --model_name_or_path was given, even if as the name of the default."""
        return not isinstance(self.model_name_or_path, _DefaultModel)

    @property
    def states_earlier_run(self) -> bool:
        """Tell whether --split_from names a run."""
        return self.split_from not in (None, NO_RUN)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the options with the active MLflow run, since Spark's workers cannot see the driver's."""
        return {**vars(self), "mlflow_run_id": self.mlflow_run_id or active_mlflow_run()}

    def __copy__(self) -> "TrainConfig":
        """Return this frozen config itself. A copy made through `__getstate__` would be tied to the active run."""
        return self

    def __deepcopy__(self, memo: object) -> "TrainConfig":
        return self


def list_paths(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    """List the values of an option that may be repeated."""
    return [os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given or ())]


def types_allowed_by(hint: Any) -> list[Any]:
    """Flatten a type hint into the types and the literal strings that it admits."""
    if get_origin(hint) in (Union, UnionType):
        return [allowed for part in get_args(hint) for allowed in types_allowed_by(part)]
    return list(get_args(hint)) if get_origin(hint) is Literal else [get_origin(hint) or hint]


def describe_values(hint: Any) -> str:
    """Say in words which values a type hint admits, for help and error messages."""
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return " or ".join(
        names.get(kind, kind) for kind in types_allowed_by(hint) if kind in names or isinstance(kind, str)
    )


def checked(declared: Field[Any], value: Any) -> Any:
    """Return an option's value as a plain Python one, or refuse it. Paths and NumPy numbers are converted."""
    allowed = types_allowed_by(declared.type)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if Sequence in allowed and isinstance(value, list | tuple) and value:
        items = list(dict.fromkeys(checked(declared, item) for item in value if isinstance(item, str | os.PathLike)))
        if items and all(isinstance(item, str | os.PathLike) for item in value):
            return tuple(items) if len(items) > 1 else items[0]
    elif isinstance(value, Real) and not isinstance(value, bool):
        if int in allowed and isinstance(value, Integral):
            return _check_bounds(declared, int(value))
        if float in allowed and math.isfinite(value):
            return _check_bounds(declared, float(value))
    elif isinstance(value, str):
        if not value.strip() and declared.name != "source_prefix":  # an empty one overrules a model's own
            raise InputError(f"--{declared.name} is empty. Give it a value, or drop it.")
        if str in allowed or value in allowed:
            return value
    elif type(value) in (bool, NoneType) and type(value) in allowed:
        return value
    is_data = hasattr(value, "shape") or (isinstance(value, list | tuple) and value)
    if is_data and declared.name in ("train_file", "validation_file", "test_file"):
        keyword = declared.name.replace("_file", "_dataset")
        raise InputError(
            f"{declared.name} takes a path. Pass this {type(value).__name__} as train(config, {keyword}=...)."
        )
    raise InputError(f"--{declared.name} cannot be {value!r}. It takes {describe_values(declared.type)}.")


def _check_bounds(declared: Field[Any], value: float) -> float:
    """Return a number, or refuse it if it is outside the option's bounds."""
    limits = declared.metadata
    if value < limits.get("least", value):
        raise InputError(f"--{declared.name} cannot be {value}. It must be at least {limits['least']}.")
    if value <= limits.get("above", -math.inf):
        raise InputError(f"--{declared.name} cannot be {value}. It must be above {limits['above']}.")
    if value >= limits.get("below", math.inf):
        raise InputError(f"--{declared.name} cannot be {value}. It must be below {limits['below']}.")
    return value


def is_turned_on(variable: str) -> bool:
    """Tell whether an environment variable is set to anything but 0 or false."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false")


def active_mlflow_run() -> str | None:
    """Return the id of this thread's active MLflow run, if any, without importing MLflow."""
    active = sys.modules["mlflow"].active_run() if sys.modules.get("mlflow") else None
    return str(active.info.run_id) if active else None


def parse_label_map(option: str | None) -> dict[str, str]:
    """Parse --label_map into a dict from old types to new ones, in which O drops a type."""
    new_types: dict[str, str] = {}
    for item in filter(str.strip, (option or "").split(",")):
        old, *new = (" ".join(part.split()) for part in item.split("="))
        if len(new) != 1 or not (old and new[0] and new[0].isprintable()):
            raise InputError(f"--label_map cannot hold {item.strip()!r}. Write it as in PERSON=PER,MISC=O.")
        new = ["O"] if new[0] in ("o", "0") else new
        if old == "O" or any(name.startswith(("B-", "I-")) for name in (old, *new)):
            raise InputError(f"--label_map cannot hold {item.strip()!r}. It takes types, not tags: PERSON=PER,MISC=O.")
        if new_types.setdefault(old, new[0]) != new[0]:
            raise InputError(f"--label_map gives {old!r} two new names. Keep one.")
    return new_types


def check_partial_labels(config: TrainConfig, *, has_validation: bool) -> None:
    """Refuse --terms without text to find them in, and either kind of partial labels without validation data."""
    if config.terms and not config.unlabelled_file:
        raise InputError("--terms needs --unlabelled_file, the text to find them in. Add it, or drop the option.")
    if (config.partial_file or config.terms) and not has_validation:
        raise InputError(
            f"--{'terms' if config.terms else 'partial_file'} needs completely labelled validation data, which "
            f"shows how many entities there really are. {HOW_TO_GET_VALIDATION}."
        )


def hub_repo_name(config: TrainConfig) -> str:
    """Return the repository that --push_to_hub uploads to, or refuse a name that the hub would."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = config.hub_model_id or Path(config.output_dir).absolute().name  # as in transformers' scripts
    try:
        validate_repo_id(name)
    except ValueError:
        raise InputError(
            f"A repository on the hub cannot be named {name!r}{'' if config.hub_model_id else ', after --output_dir'}. "
            "Pass --hub_model_id NAME or OWNER/NAME: up to 96 letters and digits, with single - _ or . between them."
        ) from None
    return name


def global_batch_size(config: TrainConfig, world_size: int) -> int:
    """Return the number of examples in one step, over all processes."""
    if config.per_device_train_batch_size or config.gradient_accumulation_steps:
        per_device = config.per_device_train_batch_size or DEFAULT_PER_DEVICE_BATCH_SIZE
        return per_device * (config.gradient_accumulation_steps or 1) * world_size
    return config.batch_size or DEFAULT_BATCH_SIZE


def stated_max_tokens(config: TrainConfig, max_length: int) -> int | None:
    """Return the token budget that the user asked for, or None.

    A per-device batch of padded rows asks for a shape in memory, as it does in transformers' scripts.
    """
    if config.max_tokens != "auto":
        return config.max_tokens
    if config.pad_to_max_length and config.per_device_train_batch_size:
        return config.per_device_train_batch_size * max_length
    return None


def inference_options(config: TrainConfig) -> dict[str, Any]:
    """Return the options for running a saved model, as `Tagger.from_pretrained` takes them."""
    device = "cpu" if config.use_cpu else None
    return {"device": device, "max_length": config.max_length, "mixed_precision": config.mixed_precision}


def options_in(config: TrainConfig, group: Group) -> dict[str, Any]:
    """Return the values of one group's options, by name."""
    return {item.name: getattr(config, item.name) for item in fields(config) if item.metadata["group"] == group}


def foreign_options(config: TrainConfig) -> dict[str, str]:
    """Return the options that only other tasks take, each with the name of its task."""
    return {option: name for name, task in TASKS.items() if name != config.task for option in task.options}


def refuse_unknown_keywords(function: str, given: Collection[str], allowed: Collection[str]) -> None:
    """Refuse a keyword that a public function does not take, and suggest the closest one that it does."""
    for name in given:
        if name not in allowed:
            close = difflib.get_close_matches(name, allowed, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Its options are {', '.join(allowed)}."
            raise InputError(f"{function}() has no option {name}. {advice}")


def config_from_keywords(function: str, given: Mapping[str, Any], allowed: Collection[str]) -> TrainConfig:
    """Make a TrainConfig of a public function's keywords, and refuse those that it does not take.

    None means the default. `label_map` may be a mapping, and `label_names` whatever `labels_by_id` takes.
    """
    refuse_unknown_keywords(function, given, allowed)
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(label_map := options.get("label_map"), Mapping):
        options["label_map"] = ",".join(f"{old}={new}" for old, new in label_map.items()) or None
    if isinstance(names := options.get("label_names"), Collection) and not isinstance(names, str):
        options["label_names"] = ",".join(labels_by_id(names, "label_names"))
    if options.keys() & GENERATION_OPTIONS:  # a saved model needs no --task
        options.setdefault("task", "text2text")
    return TrainConfig(**options)


def labels_by_id(labels: Collection[Any], keyword: str) -> list[str]:
    """List the labels in the order of their ids. They may be a list, or a model's `id2label` or `label2id`."""
    if isinstance(labels, Mapping):
        for ids, names in ((labels.keys(), labels.values()), (labels.values(), labels.keys())):
            name_of = dict(zip(map(str, ids), map(str, names), strict=True))
            if name_of.keys() == set(map(str, range(len(labels)))):
                return [name_of[str(number)] for number in range(len(labels))]
    elif not isinstance(labels, set | frozenset):
        return list(map(str, labels))
    raise InputError(f"{keyword} does not say which label has which id. Pass a list, or a dict with the ids from 0 up.")


def model_name(model: object) -> str:
    """Return a model's folder or hub name as a string, and refuse any other type."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"The model cannot be a {type(model).__name__}. Pass the path of its folder, or its name on the hub."
            + " For a model in memory, pass Tagger.from_model(model, tokenizer)." * hasattr(model, "state_dict")
        )
    return os.fsdecode(model)
