"""The sample's sentences with some of their labels taken away."""

from ner_trainer.data.spans import to_iob2, to_spans
from tests.support.sample import SAMPLE, sample_rows, write_csv


def with_types(rows, *types):
    return [(words, [tag if tag[2:] in types else "O" for tag in tags]) for words, tags in rows]


def with_every_other_entity(rows):
    return [(words, to_iob2(to_spans(tags)[number % 2 :: 2], len(tags))) for number, (words, tags) in enumerate(rows)]


def partial_options(folder, count=33):
    """Partial labels alone, which are validated once, at the end."""
    partial = write_csv(folder / "partial.csv", with_every_other_entity(sample_rows("train")[:count]))
    validated = {"validation_file": SAMPLE / "validation.csv", "eval_steps": 1000}
    return {"train_file": None, "partial_file": partial, **validated}


def terms_options(folder, count=60):
    """Raw sentences, and a list of every other name in them."""
    rows = sample_rows("train")[-count:]
    names = sorted({(" ".join(words[start:end]), kind) for words, tags in rows for start, end, kind in to_spans(tags)})
    (folder / "raw.txt").write_text("".join(" ".join(words) + "\n" for words, _ in rows))
    (folder / "terms.csv").write_text("name,type\n" + "".join(f"{name},{kind}\n" for name, kind in names[::2]))
    files = {"unlabelled_file": folder / "raw.txt", "terms": folder / "terms.csv"}
    return {"train_file": None, "validation_file": SAMPLE / "validation.csv", **files}
