"""Word scores to the most probable tag sequence that is valid: Viterbi, with no learnt transitions."""

from collections.abc import Sequence

import numpy as np

from ner_trainer.data.text.tags import Span, parse_tag, to_iob2, to_spans
from ner_trainer.tasks.ner.tagging.head import WordScores


class Decoder:
    def __init__(self, labels: Sequence[str], *, maybe_iob1: bool = False) -> None:
        """A model trained on IOB1 has the labels of IOB2, but opens its entities with I-."""
        self.labels = list(labels)
        tags = [parse_tag(label) for label in labels]
        self.types = {name for _, name in tags} - {""}
        self.iob1 = maybe_iob1 and not any(prefix == "E" for prefix, _ in tags)

        def may_follow(before: tuple[str, str], after: tuple[str, str]) -> bool:
            continues = after[0] in "IE" and before[0] in "BI" and after[1] == before[1]
            needs_opening = after[0] in "IE" and ("B", after[1]) in tags and not self.iob1
            needs_closing = before[0] in "BI" and ("E", before[1]) in tags
            return continues or not (needs_opening or needs_closing)

        def penalties(allowed: list[bool] | list[list[bool]]) -> WordScores:
            return np.where(allowed, 0, -np.inf).astype(np.float32)

        outside = ("O", "")
        self.first = penalties([may_follow(outside, tag) for tag in tags])
        self.last = penalties([may_follow(tag, outside) for tag in tags])
        self.between = penalties([[may_follow(before, after) for after in tags] for before in tags])

    def path(self, scores: WordScores) -> list[int]:
        greedy = scores.argmax(-1)
        if self.first[greedy[0]] + self.between[greedy[:-1], greedy[1:]].sum() + self.last[greedy[-1]] == 0:
            return list(greedy.tolist())  # valid already, as it nearly always is
        best, came_from = scores[0] + self.first, []
        for word in scores[1:]:
            candidates = best[:, None] + self.between
            came_from.append(candidates.argmax(0))
            best = candidates.max(0) + word
        path = [int((best + self.last).argmax())]
        for previous in reversed(came_from):
            path.append(int(previous[path[-1]]))
        return path[::-1]

    def entities(self, scores: WordScores) -> list[tuple[Span, float]]:
        """Each with the mean probability of its words' tags."""
        path = self.path(scores)
        probabilities = np.exp(scores[np.arange(len(path)), path])
        spans = to_spans([self.labels[label] for label in path])
        return [(span, float(probabilities[span.start : span.end].mean())) for span in spans]

    def tags(self, scores: WordScores) -> list[str]:
        return to_iob2(to_spans([self.labels[label] for label in self.path(scores)]), len(scores))
