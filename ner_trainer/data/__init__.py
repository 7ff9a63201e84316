"""Read files and hub data sets into `datasets.Dataset`s of sentences, pairs or examples. Nothing here imports torch."""
