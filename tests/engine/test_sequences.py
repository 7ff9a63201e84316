"""Whatever happens in an output folder, no user's file changes, and a run that succeeds has its own command's model.

One run is cut off at each of its writes. Seeded sequences then mix runs, kills, other options, overwrites, lost files
and users' files in one folder.
"""

import errno
import os
import random
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from ner_trainer.cli import main
from ner_trainer.storage import read_json
from tests.support.commands import flags
from tests.support.ranks import outcomes_on
from tests.support.sample import sample_rows, write_csv
from tests.support.weights import distance

pytestmark = pytest.mark.slow

KILLED = 137
SEQUENCES_A_TEST = 6
USER_FILES = [
    *("run.json", "config.yaml", "metrics.json", "report.html", "model/config.json", "model/README.md"),
    *("notes.txt", "config.yaml.partial", "model/net.py", "model/data/train.csv", "checkpoints/notes.txt"),
    *(f"checkpoints/step-{step:08d}/{name}" for step in (1, 2, 1000) for name in ("state.json", "optimizer.pt")),
    "checkpoints/step-00000002/complete.json",
]
CONTENTS = [b"[1, 2]", b'{"identity": "mine", "format_version": 1}', b"mine"]
LOSABLE_FILES = ["run.json", "metrics.json", "model/model.safetensors", "model/tokenizer.json", "model/config.json"]


def before_each_write(folder, action, can_rename):
    """Call `action` before this process changes the folder, with the file that it is about to empty, if any."""

    def watch(event, arguments):
        writes = event == "open" and isinstance(arguments[1], str) and "w" in arguments[1]
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and str(arguments[0]).startswith(str(folder)):
            if event == "os.rename" and not can_rename:
                raise OSError(errno.ENOTSUP, "not supported")
            action(Path(arguments[0]) if writes and not Path(arguments[0]).is_dir() else None)

    sys.addaudithook(watch)


def run(options, *, dies_at=None, can_rename=True):
    """Train in a real process, which may die at its Nth write and clean nothing up, and return its exit status."""
    writes = count()

    def die_if_due(emptied):
        if next(writes) == dies_at:
            if emptied:
                os.close(os.open(emptied, os.O_CREAT | os.O_TRUNC))
            os._exit(KILLED)

    if not (child := os.fork()):
        before_each_write(options["output_dir"], die_if_due, can_rename)
        os._exit(main(flags(options)))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def play(seed, folder, commands, seen):
    chance, user_files = random.Random(seed), {}
    command, can_rename = chance.choice(commands), chance.random() < 0.5
    saved_by, lost = set(), set()  # the commands that may have left something of theirs; the files

    for turn in range(chance.randint(3, 7), -1, -1):
        action = chance.choices(["run", "kill", "user file", "loss"], [2, 4, 3, 1])[0] if turn else "run"
        print(seed, action, flush=True)
        if action == "user file":
            path = folder / chance.choice(USER_FILES)
            # Inside one of our checkpoints, its own names are taken.
            if path.name == "optimizer.pt" or not any(path.parent.glob("weight-*")):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(user_files.setdefault(path, chance.choice(CONTENTS)))  # perhaps over a file of ours
        elif action == "loss":
            if (path := folder / chance.choice(LOSABLE_FILES)).exists() and path not in user_files:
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
                in_the_way = any("checkpoints" not in path.parts for path in user_files)
                assert (
                    in_the_way or folder / "run.json" in lost or (saved_by - {command["output_dir"]} and not overwrite)
                )
            else:
                saved_by.add(command["output_dir"])
        for path, content in user_files.items():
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


def kill_at_each_write(folder, command, can_rename):
    """Kill the command at each write in turn, run it again, and return the number of writes."""
    assert main(flags(command)) == 0
    for write in count():
        options = command | {"output_dir": folder / str(write)}
        if (status := run(options, dies_at=write, can_rename=can_rename)) == 0:
            break
        print("killed at write", write, flush=True)
        assert status == KILLED
        assert main(flags(options)) == 0
        assert_same_model(options["output_dir"], command["output_dir"])
    return write


def resume_from_each_write(folder, command):
    """Run the command again on all that a kill at any write would leave. Return the number of those states.

    They are recorded in one run, which is much quicker than real kills. It has no renames, so each file is
    also copied from its draft: that gives the same states, and torn files too.
    """
    root, states = command["output_dir"], []

    def record(emptied):
        state = {path: path.read_bytes() if path.is_file() else None for path in root.rglob("*")}
        state |= {emptied: b""} if emptied else {}
        if state not in states:
            states.append(state)

    before_each_write(root, record, can_rename=False)
    assert main(flags(command)) == 0
    for number, state in enumerate(states):
        copy = folder / f"state-{number}"
        copy.mkdir()
        for path, content in sorted(state.items()):
            target = copy / path.relative_to(root)
            target.mkdir() if content is None else target.write_bytes(content)
        print("resuming", copy, flush=True)
        assert main(flags(command | {"output_dir": copy})) == 0
        assert_same_model(copy, root)
    return len(states)


@pytest.fixture
def commands(options, tmp_path):
    """A run of two steps, that run at another rate, and that run on other labels."""
    rows = sample_rows("train")[:8]
    renamed = [(words, [tag.replace("PER", "WHO") for tag in tags]) for words, tags in rows]
    first, second = write_csv(tmp_path / "first.csv", rows), write_csv(tmp_path / "second.csv", renamed)
    options |= {"train_file": first, "validation_file": first, "checkpointing_steps": 1, "max_tokens": 256}
    changes = [{}, {"learning_rate": 0.02}, {"train_file": second, "validation_file": second}]
    return [options | change | {"output_dir": tmp_path / f"alone-{n}"} for n, change in enumerate(changes)]


def in_own_process(function, *arguments):
    [outcome] = outcomes_on(1, function, *arguments)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def test_the_same_command_finishes_a_run_that_was_cut_off_at_any_write(commands, tmp_path):
    assert in_own_process(resume_from_each_write, tmp_path, commands[0]) > 50


@pytest.mark.exhaustive
@pytest.mark.parametrize("can_rename", [False, True])
def test_the_same_command_finishes_a_run_that_was_killed_at_any_write(commands, tmp_path, can_rename):
    assert in_own_process(kill_at_each_write, tmp_path, commands[0], can_rename) > 50


@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.exhaustive) for part in range(1, 40))])
def test_random_sequences_change_no_users_file_and_save_no_other_commands_model(commands, tmp_path, part):
    seeds = range(part * SEQUENCES_A_TEST, (part + 1) * SEQUENCES_A_TEST)
    statuses = in_own_process(play_all, seeds, tmp_path, commands)
    assert part or statuses.keys() == {0, 2, KILLED}  # CI runs only the first part, which must meet every ending
