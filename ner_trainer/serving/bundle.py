"""The copy of this package that travels with a job, an endpoint or an MLflow model, since it is on no index."""

from pathlib import Path

from ner_trainer.serving.requirements import PACKAGE
from ner_trainer.storage import Files

# The second line is for code that links to the package. The SDK matches a link's files by their real paths.
AMLIGNORE = f"__pycache__/\n**/{PACKAGE.name}/sample/\n"


def package_files() -> dict[str, Path]:
    """List the package's files. Its sample stays behind: beside a user's data, it could be trained on."""
    names = (path.relative_to(PACKAGE.parent) for path in sorted(PACKAGE.rglob("*")) if path.is_file())
    return {
        name.as_posix(): PACKAGE.parent / name
        for name in names
        if name.parts[1] != "sample" and not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def under(folder: str, files: Files) -> dict[str, Path | bytes]:
    return {f"{folder}/{name}": content for name, content in files.items()}
