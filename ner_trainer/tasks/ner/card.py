"""The README.md that is saved with a model."""

from pathlib import Path

import yaml

from ner_trainer.engine.task import Scores

USAGE = """\
```python
from ner_trainer import Tagger

Tagger.from_pretrained("path/to/this/folder")("Ada Lovelace lived in London.")
```

It also loads in plain transformers. Only a word's first subword is trained, so aggregate by that:

```python
from transformers import pipeline

pipeline("token-classification", "path/to/this/folder", aggregation_strategy="first")
```
"""


def model_card(base_model: str, types: list[str], scores: dict[str, Scores]) -> str:
    metadata = {"library_name": "transformers", "pipeline_tag": "token-classification", "tags": ["ner_trainer"]}
    if Path(base_model).is_dir():
        base_model = Path(base_model).resolve().name  # a local path is nobody else's business
    else:
        metadata["base_model"] = base_model
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        "# Named-entity recognition model",
        f"`{base_model}`, fine-tuned with ner_trainer to find {', '.join(f'`{name}`' for name in types)}.",
    ]
    if scores:
        rows = [
            f"| {split} | {found['precision']:.4f} | {found['recall']:.4f} | {found['f1']:.4f} | {found['support']} |"
            for split, found in scores.items()
        ]
        parts.append("\n".join(["| Data | Precision | Recall | F1 | Entities |", "|---|---|---|---|---|", *rows]))
    return "\n\n".join([*parts, USAGE])
