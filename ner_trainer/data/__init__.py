"""Files and hub sets in, `datasets.Dataset`s of words and IOB2 tags out. Nothing here imports torch."""
