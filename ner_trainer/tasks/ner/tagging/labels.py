"""The labels of a saved head."""

from ner_trainer.runtime.protocols import ModelConfig


def labels_of(config: ModelConfig) -> list[str]:
    """In the order of the head's rows. Empty for a model that has not been trained to tag."""
    if not any(kind.endswith("ForTokenClassification") for kind in config.architectures or ()):
        return []
    names = {int(number): label for number, label in (config.id2label or {}).items()}
    return [names[number] for number in sorted(names)]
