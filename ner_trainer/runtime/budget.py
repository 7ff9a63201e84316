"""How many tokens one rank holds at once, and what it has learnt about that from experience."""

from dataclasses import dataclass, field

from ner_trainer.runtime.batching import MicroBatch

SAFE_SHARE = 0.9  # of what has fitted; the rest is for fragmentation


@dataclass
class TokenBudget:
    max_tokens: int
    recoveries: int = 0
    _fitted: dict[int, int] = field(default_factory=dict)  # the most slots, by row length

    def note_fitted(self, micro_batch: MicroBatch) -> None:
        self._fitted[micro_batch.length] = max(micro_batch.slots, self._fitted.get(micro_batch.length, 0))

    def is_safe(self, micro_batch: MicroBatch) -> bool:
        """Whether it is well within one that has fitted, both in slots and in attention's slots x length."""
        return any(
            micro_batch.slots * max(1, micro_batch.length / length) <= SAFE_SHARE * slots
            for length, slots in self._fitted.items()
        )

    def shrink(self, failed: MicroBatch) -> bool:
        """Halve the budget, unless what failed was one example already."""
        self._fitted.clear()
        if len(failed.examples) == 1:
            return False
        self.max_tokens = max(1, min(self.max_tokens, failed.slots) // 2)
        return True
