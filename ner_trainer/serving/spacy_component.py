"""The tagger as a component of a spaCy pipeline: `nlp.add_pipe("ner_trainer", config={"model": "out/model"})`.

spaCy imports this module whenever it builds any pipeline, so all that is not spaCy's is imported on first use.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spacy.language import Language
from spacy.scorer import get_ner_prf
from spacy.tokens import Doc, SpanGroup
from spacy.util import minibatch

from ner_trainer.data.spans import Span, depths
from ner_trainer.errors import InputError

if TYPE_CHECKING:
    from ner_trainer.tasks.ner.tagger import Entity, Tagger


class TaggerComponent:
    """Sets `doc.ents`, which cannot overlap, and keeps every entity in `doc.spans[name]`."""

    def __init__(self, name: str, model: str, overwrite_ents: bool, **loading: Any) -> None:
        self.name, self.overwrite_ents, self.loading = name, overwrite_ents, loading  # the tagger's keywords
        self.model = str(Path(model).absolute()) if Path(model).is_dir() else model

    @cached_property
    def tagger(self) -> "Tagger":
        """Return the model, loaded on first use: `spacy.load` gives its path only after building the component."""
        from ner_trainer.tasks.ner.tagger import Tagger

        return Tagger.from_pretrained(self.model, **self.loading)

    def initialize(self, get_examples: object = None, *, nlp: object = None) -> None:
        """Load the model now, so that a wrong path is refused early."""
        _ = self.tagger

    def __call__(self, doc: Doc) -> Doc:
        return self._annotate(doc, self.tagger(doc.text))

    def pipe(self, docs: Iterable[Doc], *, batch_size: int = 128) -> Iterator[Doc]:
        """Yield the documents with their entities set, tagging a batch at a time."""
        for batch in minibatch(docs, batch_size):
            yield from map(self._annotate, batch, self.tagger([doc.text for doc in batch]))

    def score(self, examples: Iterable[Any], **settings: Any) -> dict[str, Any]:
        """Compute spaCy's precision, recall and F1 of `doc.ents`."""
        return dict(get_ner_prf(examples))

    def to_disk(self, path: str | Path, *, exclude: Iterable[str] = ()) -> None:
        """Save a copy of the model, so that the pipeline loads on any machine."""
        from huggingface_hub import try_to_load_from_cache

        from ner_trainer.manifest import as_shared, list_model_files
        from ner_trainer.storage import MODEL_FILE, refusing_unwritable, replace_files

        self.initialize()  # so that only a tagger is saved, and one from the hub is in the cache
        source, target = Path(self.model), Path(path) / "model"
        if not source.is_dir():
            cached = None if source.is_absolute() else try_to_load_from_cache(self.model, "config.json")
            if not isinstance(cached, str):
                raise InputError(f"The files of {self.model} are gone since it was loaded. Put them back to save it.")
            source = Path(cached).parent
        files = {name: as_shared(file) for name, file in list_model_files(source).items()}
        with refusing_unwritable(target):
            replace_files(target, files)
            for file in target.iterdir():
                if file.name not in files and MODEL_FILE.fullmatch(file.name):  # an earlier model's would load too
                    file.unlink()

    def from_disk(self, path: str | Path, *, exclude: Iterable[str] = ()) -> "TaggerComponent":
        """Load the copy of the model that `to_disk` saved."""
        self.model = str(Path(path).absolute() / "model")
        vars(self).pop("tagger", None)
        self.initialize()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickle all but the model. An ONNX session cannot be pickled, so another process loads its own."""
        return {name: value for name, value in vars(self).items() if name != "tagger"}

    def _annotate(self, doc: Doc, entities: "list[Entity]") -> Doc:
        """Put all the entities in `doc.spans`, and as many as do not overlap in `doc.ents`."""
        spans = [doc.char_span(e["start"], e["end"], e["label"], alignment_mode="expand") for e in entities]
        scores = [entity["score"] for entity in entities]
        offsets = [[entity["start"], entity["end"]] for entity in entities]
        attrs = {"scores": scores, "probabilities": [entity["probability"] for entity in entities], "offsets": offsets}
        doc.spans[self.name] = SpanGroup(doc, name=self.name, spans=spans, attrs=attrs)
        # Of entities that share a token, `doc.ents` gets the outer one, and then the one with the higher score.
        found = [Span(entity["start"], entity["end"], entity["label"]) for entity in entities]
        depth = depths(found)
        ours = [spans[at] for at in sorted(range(len(spans)), key=lambda at: (depth[found[at]], -scores[at]))]
        kept, taken = [], set[int]()
        for span in [*ours, *doc.ents] if self.overwrite_ents else [*doc.ents, *ours]:
            if taken.isdisjoint(tokens := range(span.start, span.end)):
                kept.append(span)
                taken.update(tokens)
        doc.ents = kept
        return doc


def make_tagger(
    nlp: Language,
    name: str,
    model: str,
    overwrite_ents: bool = False,
    device: str | None = None,
    max_length: int | None = None,
    mixed_precision: str = "auto",
    threshold: float = 0.0,
    min_precision: float | None = None,
    min_recall: float | None = None,
) -> TaggerComponent:
    """Build the component for spaCy's factory. Saved pipelines and setup.cfg name this function."""
    runtime = {"device": device, "max_length": max_length, "mixed_precision": mixed_precision}
    limits = {"threshold": threshold, "min_precision": min_precision, "min_recall": min_recall}
    return TaggerComponent(name, model, overwrite_ents, **limits, **runtime)


Language.factory(
    "ner_trainer",
    func=make_tagger,
    assigns=["doc.ents", "doc.spans", "token.ent_iob", "token.ent_type"],
    default_score_weights={"ents_f": 1.0, "ents_p": 0.0, "ents_r": 0.0, "ents_per_type": None},
)
