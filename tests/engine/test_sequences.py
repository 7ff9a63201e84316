"""Seeded sequences of runs, kills, other options, overwrites, losses and strangers' files, all in one folder."""

import errno
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from ner_trainer.cli import main
from ner_trainer.storage import read_json
from tests.support.commands import flags
from tests.support.ranks import outcomes_on
from tests.support.sample import sample_rows, write_csv
from tests.support.weights import distance

KILLED = 137
SEQUENCES_A_TEST = 12
STRANGERS = [
    *("run.json", "config.yaml", "metrics.json", "report.html", "model/config.json", "model/README.md"),
    *("notes.txt", "config.yaml.partial", "model/net.py", "model/data/train.csv", "checkpoints/notes.txt"),
    *(f"checkpoints/step-{step:08d}/{name}" for step in (1, 2, 1000) for name in ("state.json", "optimizer.pt")),
    "checkpoints/step-00000002/complete.json",
]
CONTENTS = [b"[1, 2]", b'{"identity": "mine", "format_version": 1}', b"mine"]
LOSSES = ["run.json", "metrics.json", "model/model.safetensors", "model/tokenizer.json", "model/config.json"]


def run(options, *, dies_at=None, can_rename=True):
    """The exit status of a real process, which may die at its Nth change to the folder and clean nothing up."""
    root, changes = str(options["output_dir"]), iter(range(10**6))

    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and str(arguments[0]).startswith(root):
            if event == "os.rename" and not can_rename:
                raise OSError(errno.ENOTSUP, "not supported")
            if next(changes) == dies_at:
                if writes and not Path(arguments[0]).is_dir():
                    os.close(os.open(arguments[0], os.O_CREAT | os.O_TRUNC))
                os._exit(KILLED)

    if not (child := os.fork()):
        sys.addaudithook(watch)
        os._exit(main(flags(options)))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def play(seed, folder, commands, seen):
    chance, strangers = random.Random(seed), {}
    command, can_rename = chance.choice(commands), chance.random() < 0.5
    saved_by, lost = set(), set()  # the commands that may have left something of theirs; the files

    for turn in range(chance.randint(3, 7), -1, -1):
        action = chance.choices(["run", "kill", "stranger", "loss"], [2, 4, 3, 1])[0] if turn else "run"
        print(seed, action, flush=True)
        if action == "stranger":
            path = folder / chance.choice(STRANGERS)
            # Inside one of our checkpoints, its own names are taken.
            if path.name == "optimizer.pt" or not any(path.parent.glob("weight-*")):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(strangers.setdefault(path, chance.choice(CONTENTS)))  # perhaps over a file of ours
        elif action == "loss":
            if (path := folder / chance.choice(LOSSES)).exists() and path not in strangers:
                path.write_bytes(b"") if chance.random() < 0.5 else path.unlink()
                lost.add(path)
        else:
            command = chance.choice(commands) if chance.random() < 0.4 else command
            overwrite = chance.random() < 0.3
            options = command | {"output_dir": folder, "overwrite_output_dir": overwrite}
            status = run(options, dies_at=chance.randrange(90) if action == "kill" else None, can_rename=can_rename)
            seen[status] += 1
            assert status in (0, 2, KILLED)
            if status == 0:
                assert_same_model(folder, command["output_dir"])
                saved_by.clear()
            if status == 2:  # never without a cause
                in_the_way = any("checkpoints" not in path.parts for path in strangers)
                assert (
                    in_the_way or folder / "run.json" in lost or (saved_by - {command["output_dir"]} and not overwrite)
                )
            else:
                saved_by.add(command["output_dir"])
        for path, content in strangers.items():
            assert path.read_bytes() == content, path


def assert_same_model(found, expected):
    assert distance(found / "model", expected / "model") == 0
    assert (
        AutoConfig.from_pretrained(found / "model").id2label == AutoConfig.from_pretrained(expected / "model").id2label
    )
    assert (found / "model/tokenizer.json").read_bytes() == (expected / "model/tokenizer.json").read_bytes()
    assert AutoTokenizer.from_pretrained(found / "model")("Ada")["input_ids"]
    assert read_json(found / "metrics.json")["validation"] == read_json(expected / "metrics.json")["validation"]


def play_all(seeds, folder, commands):
    seen = Counter()
    for command in commands:  # each alone in a fresh folder, to compare with
        assert main(flags(command)) == 0
    for seed in seeds:
        play(seed, folder / str(seed), commands, seen)
    return seen


@pytest.mark.parametrize("part", [pytest.param(part, marks=[pytest.mark.slow] * bool(part)) for part in range(20)])
def test_no_strangers_byte_changes_and_success_means_that_commands_model(options, tmp_path, part):
    rows = sample_rows("train")[:8]
    renamed = [(words, [tag.replace("PER", "WHO") for tag in tags]) for words, tags in rows]
    first, second = write_csv(tmp_path / "first.csv", rows), write_csv(tmp_path / "second.csv", renamed)
    options |= {"train_file": first, "validation_file": first, "checkpointing_steps": 1, "max_tokens": 256}
    changes = [{}, {"learning_rate": 0.02}, {"train_file": second, "validation_file": second}]
    commands = [options | change | {"output_dir": tmp_path / f"alone-{n}"} for n, change in enumerate(changes)]
    seeds = range(part * SEQUENCES_A_TEST, (part + 1) * SEQUENCES_A_TEST)
    [seen] = outcomes_on(1, play_all, seeds, tmp_path, commands)
    if isinstance(seen, Exception):
        raise seen
    assert seen.keys() == {0, 2, KILLED}
