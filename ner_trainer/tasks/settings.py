"""What ner_trainer adds to a saved model's config.json."""

from typing import Any

from transformers import PreTrainedConfig

from ner_trainer.errors import InputError

SETTINGS_KEY = "ner_trainer"
FORMAT_VERSION = 1


def saved_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Empty for a model from elsewhere."""
    settings: dict[str, Any] = getattr(config, SETTINGS_KEY, {})
    if (version := settings.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise InputError(
            f"{config.name_or_path} has format version {version}, and this ner_trainer reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    return settings


def record_settings(config: PreTrainedConfig, **settings: Any) -> None:
    setattr(config, SETTINGS_KEY, {"format_version": FORMAT_VERSION, **settings})
