"""`--environment`: one that Azure need not build."""

import re

from ner_trainer.errors import InputError

REGISTERED = r"azureml:[\w.-]+[:@][\w.-]+|azureml://registries/[\w.-]+/environments/[\w.-]+/(versions|labels)/[\w.-]+"
# With a slash, since NAME:VERSION alone might be either.
IMAGE = r"(?!azureml:)[a-z0-9][\w.:-]*(/[\w.-]+)+(:[\w.-]+)?(@sha256:[0-9a-f]{64})?"


def existing_environment(given: str) -> str | dict[str, str]:
    """As Azure's YAML states it."""
    if given.endswith((".yml", ".yaml", "Dockerfile")):
        raise InputError(
            f"--environment {given} is a file. Register it with `az ml environment create`, and pass its name; or drop "
            "the option, and edit the environment.yml that is written."
        )
    if re.fullmatch(REGISTERED, given, re.ASCII):
        return given
    if re.fullmatch(IMAGE, given, re.ASCII):
        return {"image": given}
    raise InputError(
        f"--environment cannot be {given!r}. Write azureml:NAME:VERSION, azureml:NAME@latest, "
        "azureml://registries/REGISTRY/environments/NAME/labels/latest, or an image with its registry, "
        "as in mine.azurecr.io/ner:1."
    )
