"""Words, sentences and tags. These are pure functions, which prediction shares."""
