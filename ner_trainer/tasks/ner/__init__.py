"""Named-entity recognition: words to windows of subwords, and logits back to entities."""
