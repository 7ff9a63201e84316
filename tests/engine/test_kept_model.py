"""Which model a run keeps: none worse than it began with, and the later of two that validation cannot tell apart."""

import shutil
from functools import partial

import pytest

from ner_trainer import TrainConfig, read_corpus, train
from ner_trainer.engine.checkpoint import RunState, list_checkpoints
from ner_trainer.engine.loop import Loop
from ner_trainer.engine.tracking import Trackers
from ner_trainer.errors import TrainingError
from ner_trainer.tasks import package_of
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.predictor import Predictor
from tests.support.faults import signal_at_step
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.sample import SAMPLE, sample_rows, write_csv
from tests.support.scoring import scores_of
from tests.support.texts import sample_texts, save_tiny_seq2seq, write_texts
from tests.support.weights import distance

WARNING = "THE RUN ENDS WITH THE STARTING WEIGHTS"


class Interrupted(Exception):
    pass


def state_after(scores, tolerance=0, greater_is_better=True):
    """Validate with each score at the step of its index. None skips a step."""
    state = RunState()
    for state.step, score in enumerate(scores):
        if score is not None:
            state.record_validation({"score": score}, "score", greater_is_better, tolerance)
    return state


@pytest.mark.parametrize(
    ("scores", "tolerance", "kept"),
    [
        ([0.8, 0.5, 0.7], 0, 0),
        ([0.8, 0.5, 0.8], 0, 2),
        ([None, 0.8, 0.7], 0, 1),
        ([None, 0.8, 0.7], 0.15, 2),
        ([None, 0.8, 0.7, 0.6, 0.5], 0.15, 2),  # it does not drift down
        ([0.75, 0.8, 0.7], 0.15, 1),
        ([None, 0.3, 0], 0.5, 1),
        ([None, 0, 0], 0.5, 2),
    ],
)
def test_the_kept_step(scores, tolerance, kept):
    assert state_after(scores, tolerance).best_step == kept


@pytest.mark.parametrize(("losses", "kept"), [([1, 2, 1.1], 0), ([3, 1, 1.1, 1.3], 2)])
def test_the_kept_step_where_less_is_better(losses, kept):
    assert state_after(losses, 0.2, greater_is_better=False).best_step == kept


@pytest.mark.parametrize(("scores", "without_gain"), [([0.9, 0.5, 0.6, 0.7], 0), ([None, 0.8, 0.7, 0.75], 2)])
def test_a_gain_is_a_new_top_score_after_step_0(scores, without_gain):
    assert state_after(scores, 0.2).validations_without_gain == without_gain


@pytest.fixture
def harmful(options, trained_model, tmp_path):
    """A run of six steps that teaches a trained model to mistake one type for another."""
    swap = {"PER": "LOC", "LOC": "ORG", "ORG": "PER"}
    rows = [(words, [tag[:2] + swap.get(tag[2:], tag[2:]) for tag in tags]) for words, tags in sample_rows("train")]
    files = {"train_file": write_csv(tmp_path / "swapped.csv", rows[33:66]), "validation_file": options["train_file"]}
    return options | files | {"model_name_or_path": trained_model, "test_file": SAMPLE / "test.csv"}


def assert_is_the_start(result, options):
    start = Predictor(str(options["model_name_or_path"]), mixed_precision="no")
    assert distance(result.model_dir, options["model_name_or_path"]) == 0
    for split in ("validation", "test"):
        assert result.metrics[split].items() >= scores_of(start, read_corpus(options[f"{split}_file"])).items()


@pytest.mark.parametrize(("lora_rank", "rate"), [(None, 0.01), pytest.param(4, 0.1, marks=pytest.mark.slow)])
def test_a_run_that_only_harms_ends_with_the_starting_weights(harmful, lora_rank, rate, caplog, monkeypatch):
    calls, tracked = [], []
    monkeypatch.setattr(Trackers, "log", lambda _, prefix, values, step: tracked.append((prefix, step)))
    result = train(TrainConfig(**harmful | {"learning_rate": rate}, lora_rank=lora_rank), callback=calls.append)
    assert_is_the_start(result, harmful)
    assert [call.step for call in calls if call.validation] == [0, 3, 6]
    assert tracked[0] == ("validation", 0)
    assert f"{WARNING}, since no later model was as good" in caplog.text
    assert f"--learning_rate below {rate}" in caplog.text
    assert Predictor(str(result.model_dir)).calibration


@pytest.mark.parametrize(
    "sharding",
    [
        *(pytest.param(mode, marks=pytest.mark.distributed) for mode in ("none", "fsdp")),
        *(pytest.param(mode, marks=pytest.mark.exhaustive) for mode in ("optimizer", "zero2", "zero3")),
    ],
)
def test_two_ranks_go_back_to_the_starting_weights_after_a_kill(harmful, sharding, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    harmful |= {"sharding": sharding, "checkpointing_steps": 2}
    assert outcomes_on(2, train_with, harmful, partial(signal_at_step, 5)) == [None, None]
    result = train_on(2, harmful)
    assert result.metrics["train"]["resumed_from_step"] == 4
    assert_is_the_start(result, harmful)


def interrupt(options, step):
    def callback(progress):
        if progress.step == step and progress.validation:
            raise Interrupted

    with pytest.raises(Interrupted):
        train(TrainConfig(**options), callback=callback)


@pytest.mark.parametrize(("step", "validated"), [(0, [0, 3, 6]), (3, [6]), (6, [])])
def test_a_resumed_run_still_ends_with_the_starting_weights(harmful, step, validated):
    interrupt(harmful, step)
    calls = []
    assert_is_the_start(train(TrainConfig(**harmful), callback=calls.append), harmful)
    assert [call.step for call in calls if call.validation] == validated


def test_a_run_that_fails_after_step_0_leaves_its_folder_free(harmful):
    with pytest.raises(ZeroDivisionError):
        train(TrainConfig(**harmful), callback=lambda progress: progress.step and 1 / 0)
    assert train_with(harmful | {"learning_rate": 1e-5, "max_train_steps": 1}).metrics["train"]["steps"] == 1


def test_the_callback_can_end_a_run_at_step_0(harmful, caplog):
    result = train(TrainConfig(**harmful), callback=lambda progress: True)
    assert result.metrics["train"]["steps"] == 0
    assert_is_the_start(result, harmful)
    assert WARNING not in caplog.text


def test_the_starting_weights_take_the_place_of_a_damaged_best(harmful, monkeypatch):
    validate = Loop.validate

    def flattering(loop):
        with monkeypatch.context() as patch:
            if loop.state.step == 3:
                patch.setattr(NerExamples, "score", lambda *_: {"f1": 1.0})
            return validate(loop)

    monkeypatch.setattr(Loop, "validate", flattering)
    interrupt(harmful := harmful | {"checkpointing_steps": 4}, 6)
    [_, best] = list_checkpoints(harmful["output_dir"] / "checkpoints")
    (best.folder / "weight-00000.safetensors").write_bytes(b"torn")
    assert_is_the_start(train_with(harmful), harmful)


def test_a_starting_model_that_has_changed_is_not_taken_for_the_one_that_was_validated(harmful, tiny_model, tmp_path):
    start = shutil.copytree(harmful["model_name_or_path"], tmp_path / "start")

    def replace_weights(progress):
        if progress.step == 6:
            shutil.copyfile(f"{tiny_model()}/model.safetensors", start / "model.safetensors")

    with pytest.raises(TrainingError, match="has changed during this run"):
        train(TrainConfig(**harmful | {"model_name_or_path": start}), callback=replace_weights)


def build(options, task="ner"):
    corpora = {split: read_corpus(options[f"{split}_file"], task=task) for split in ("train", "validation")}
    return package_of(task).build(TrainConfig(**options, task=task), corpora)


@pytest.mark.parametrize(
    ("types", "changes", "expected"),
    [(["PER", "NEW"], {}, True), (["NEW"], {}, False), (["PER"], {"head": "spans"}, False)],
)
def test_a_tagger_starts_trained_if_its_head_keeps_a_type(harmful, tmp_path, types, changes, expected):
    file = write_csv(tmp_path / "new.csv", [(["Ada", "left"], [f"B-{name}", "O"]) for name in types])
    assert build(harmful | changes | {"train_file": file, "keep_types": False}).starts_trained == expected


def test_an_encoder_without_a_head_is_not_validated_at_step_0(harmful, tiny_model):
    calls = []
    train(TrainConfig(**harmful | {"model_name_or_path": tiny_model(head=False)}), callback=calls.append)
    assert [call.step for call in calls if call.validation] == [3, 6]


@pytest.mark.parametrize(("entities", "tolerance"), [(0, 0), (20, 0.25), (200, 0)])
def test_a_taggers_tolerance_is_five_entities(options, tmp_path, entities, tolerance):
    rows = [(["It", "rained"], ["O", "O"]), *((["Ada", str(number)], ["B-PER", "O"]) for number in range(entities))]
    assert build(options | {"validation_file": write_csv(tmp_path / "few.csv", rows)}).tolerance == tolerance


def test_pairs_and_texts_start_trained_and_have_a_tolerance(tiny_model, tmp_path):
    def task_on(file, model, name):
        return build({"train_file": file, "validation_file": file, "model_name_or_path": model}, name)

    pairs = task_on(write_pairs(tmp_path / "pairs.csv", sample_pairs(20, True)), tiny_model(head=False), "pairs")
    assert (pairs.starts_trained, pairs.tolerance) == (True, 0.25)
    file = write_texts(tmp_path / "texts.csv", sample_texts(20))
    texts = task_on(file, save_tiny_seq2seq(tmp_path / "t5"), "text2text")
    assert texts.starts_trained
    assert texts.tolerance == pytest.approx(5 * 4 / texts.splits["validation"].target_sizes.sum())


def test_a_few_sentences_do_not_choose_an_earlier_model(options, tiny_model, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "ner_trainer")
    scripted, score = iter([0.9, 0.8]), NerExamples.score
    monkeypatch.setattr(NerExamples, "score", lambda self, found: score(self, found) | {"f1": next(scripted)})
    options["validation_file"] = write_csv(tmp_path / "few.csv", sample_rows("validation")[:13])
    assert train_with(options | {"model_name_or_path": tiny_model(head=False)}).metrics["validation"]["f1"] == 0.8
    assert caplog.text.count("The validation data is so small") == 1
