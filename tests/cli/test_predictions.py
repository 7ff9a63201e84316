import pytest

from ner_trainer.cli.printing import print_highlighted


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([(0, 1, "X"), (1, 3, "Y")], "[a](X 0.50)[ b](Y 0.50) c d"),
        ([(0, 5, "X"), (0, 1, "Y"), (2, 5, "Z"), (4, 5, "Y")], "[[a](Y 0.50) [b [c](Y 0.50)](Z 0.50)](X 0.50) d"),
        ([(2, 3, "X"), (2, 3, "Y")], "a [[b](Y 0.50)](X 0.50) c d"),
        ([(0, 3, "X"), (2, 7, "X"), (6, 7, "Y")], "[#1 a [#2 b](#1 X 0.50) c [d](Y 0.50)](#2 X 0.50)"),
    ],
)
def test_pretty_shows_the_text_once_however_entities_overlap(capsys, spans, expected):
    entities = [{"start": start, "end": end, "label": name, "score": 0.5} for start, end, name in spans]
    print_highlighted([{"text": "a b c d", "entities": entities}])
    assert capsys.readouterr().out == expected + "\n"
