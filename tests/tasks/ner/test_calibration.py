"""The arithmetic, on simulated entities. test_calibrated_models.py has it in training and prediction."""

import json
import math

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from ner_trainer import InputError
from ner_trainer.tasks.ner.calibration import (
    MAX_OPERATING_POINTS,
    Calibration,
    OperatingPoint,
    Reliability,
    choose_operating_point,
)


def too_sure(count, seed=0):
    """Raw probabilities, whether each entity is right, and the true chance of that."""
    random = np.random.default_rng(seed)
    logits = random.normal(4, 3, count).clip(-13, 13)
    truth = expit(0.6 * logits - 0.8)
    return expit(logits), random.random(count) < truth, truth


def fit(raw, right):
    return Calibration.fit(zip(raw, right, strict=True), len(raw))


def test_a_fit_finds_the_true_probabilities():
    calibration, (raw, _, truth) = fit(*too_sure(5000)[:2]), too_sure(200, seed=1)
    assert np.abs(raw - truth).max() > 0.2
    assert list(map(calibration.probability, raw)) == pytest.approx(truth, abs=0.03)


@pytest.mark.floors
@pytest.mark.parametrize("seed", range(20))
def test_the_fit_minimises_the_loss_however_odd_the_data(seed):
    random = np.random.default_rng(seed)
    count = random.choice([1, 3, 30, 3000])
    logits = random.normal(random.uniform(-10, 10), random.choice([0, 1, 8]), count).clip(-13, 13)
    right = random.random(count) < expit(random.choice([-2, 0, 1, 50]) * logits + random.choice([-50, 0, 50]))

    def loss(weights):
        low, high, intercept = weights
        fitted = low * log_expit(logits) - high * log_expit(-logits) + intercept
        return (
            -log_expit(np.where(right, fitted, -fitted)).sum() + ((low - 1) ** 2 + (high - 1) ** 2 + intercept**2) / 2
        )

    best, found = (
        minimize(loss, [1, 1, 0], bounds=[(0.01, None), (0.01, None), (None, None)]),
        fit(expit(logits), right),
    )
    assert min(found.low_slope, found.high_slope) >= 0.01
    assert loss([found.low_slope, found.high_slope, found.intercept]) <= best.fun + 1e-3


def test_unlikely_entities_that_are_often_right_do_not_bend_the_fit_for_the_sure_ones():
    raw, right = np.repeat([0.001, 0.5, 0.9, 0.99], 500), np.arange(500) < np.array([[200], [250], [425], [490]])
    calibration = fit(raw, right.ravel())
    assert list(map(calibration.probability, raw[::500])) == pytest.approx(right.mean(1), abs=0.05)


@pytest.mark.parametrize("is_right", [False, True])
def test_few_entities_give_a_cautious_fit_and_many_an_increasing_one(is_right):
    few, many = (fit([0.7] * count, [is_right] * count) for count in (2, 2000))
    assert 0.75 < few.probability(0.7) < 0.95 if is_right else 0.25 < few.probability(0.7) < 0.65
    assert many.probability(0.7) == pytest.approx(float(is_right), abs=0.01)
    curve = list(map(many.probability, [0, 0.1, 0.5, 0.9, 1]))
    assert 0 <= curve[0] < curve[1] < curve[2] < curve[3] <= curve[4] <= 1


def test_without_an_entity_there_is_no_fit():
    assert Calibration.fit([], 5) is None


def test_the_saved_operating_points_are_few_and_count_as_prediction_does():
    raw, right, _ = too_sure(3000)
    calibration = fit(raw := raw.round(2), right)  # with ties
    assert (
        Calibration.from_settings(json.loads(json.dumps({"calibration": calibration.to_settings()})), "m")
        == calibration
    )
    assert 10 < len(calibration.operating_points) <= MAX_OPERATING_POINTS
    given = np.array([round(calibration.probability(value), 4) for value in raw])
    assert calibration.operating_points[-1] == (given.min(), 3000, right.sum())
    assert all(
        (kept, hits) == ((given >= at).sum(), right[given >= at].sum())
        for at, kept, hits in calibration.operating_points
    )


SAVED = {"low_slope": 1, "high_slope": 1, "intercept": 0, "support": 9}
SAVED |= {"threshold": [0.5, 0], "kept": [4, 8], "right": [4, 6]}


@pytest.mark.parametrize(
    "damaged",
    [
        *("yes", [], {}, 0),
        *(SAVED | {"low_slope": slope} for slope in ("1", None, -1, 0, math.nan, 10**400)),
        *(SAVED | {"kept": kept} for kept in (3, [4], [0, 8], [3, 8], [[4], [8]])),
        SAVED | {"threshold": [], "kept": [], "right": []},
        SAVED | {"support": 2},
    ],
)
def test_a_damaged_fit_is_refused(damaged):
    assert Calibration.from_settings({"calibration": SAVED}, "out/model")
    with pytest.raises(InputError, match=r'"calibration" in the config.json of out/model .* delete this key'):
        Calibration.from_settings({"calibration": damaged}, "out/model")


@pytest.mark.parametrize("count", [60, 600])
def test_a_chosen_threshold_seldom_gives_less_than_was_asked(count):
    raw, _, truth = too_sure(2000, seed=1000)
    outcomes = []
    for seed in range(200):
        calibration = fit(*too_sure(count, seed)[:2])
        if max(point.precision_lower_bound for point in calibration.operating_points) >= 0.9:
            kept = (
                np.array(list(map(calibration.probability, raw)))
                >= choose_operating_point(calibration.operating_points, 0.9, "m")[0]
            )
            outcomes.append(truth[kept].mean())
    assert len(outcomes) > 50
    assert sum(precision < 0.9 for precision in outcomes) <= 0.08 * 200
    assert np.mean(outcomes) < 0.95  # nor is it so cautious that it throws the recall away


def test_a_precision_that_all_entities_reach_keeps_none_below_the_validated_ones():
    calibration = Calibration.fit(((raw, True) for raw in np.linspace(0.9, 0.999, 100)), 100)
    least = round(calibration.probability(0.9), 4)
    assert calibration.operating_points[-1] == (least, 100, 100) == calibration.operating_point(0.95, "m")


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"threshold": [0.99, 0.8, 0], "kept": [30, 51, 52], "right": [30, 51, 52]}, (0.8, 51, 51)),
        ({"threshold": [0], "kept": [52], "right": [52]}, (1, 52, 52)),
    ],
)
def test_the_threshold_0_of_an_earlier_release_gives_way_to_one_that_was_validated(saved, expected):
    calibration = Calibration.from_settings({"calibration": SAVED | {"support": 52} | saved}, "m")
    assert calibration.operating_point(0.95, "m") == expected


def test_the_highest_precision_is_taken_and_the_next_is_refused():
    calibration = Calibration(1, 1, 0, 24, (OperatingPoint(0.7, 24, 24),))
    assert calibration.max_precision == 0.89
    assert calibration.operating_point(0.89, "m").threshold == 0.7
    with pytest.raises(InputError, match=r"Ask for 0\.89 or less"):
        calibration.operating_point(0.9, "m")


def test_the_threshold_with_most_recall_is_chosen_though_a_higher_one_fails():
    points = [
        OperatingPoint(0.99, 10, 9),
        OperatingPoint(0.9, 200, 196),
        OperatingPoint(0.8, 300, 285),
        OperatingPoint(0.6, 350, 318),
        OperatingPoint(0, 500, 400),
    ]
    assert choose_operating_point(points, 0.9, "m") == points[2]
    assert choose_operating_point(points, 0.5, "m") == points[-1]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (
            [OperatingPoint(0, 24, 24)],
            "only 24 entities there, and it takes 25 .* Ask for 0.89 or less, or .* more validation",
        ),
        (
            [OperatingPoint(0.9, 10, 10), OperatingPoint(0, 100, 50)],
            "may be chance. Of its 10 surest, 10 were right. Ask for 0.78",
        ),
        (
            [OperatingPoint(0.9, 500, 400), OperatingPoint(0, 900, 500)],
            "no threshold reached that.* Ask for 0.76 or less, or .* better",
        ),
        ([OperatingPoint(0, 100, 0)], "Drop --min_precision"),
    ],
)
def test_a_precision_that_is_not_borne_out_is_refused_with_the_reason(points, message):
    with pytest.raises(InputError, match=message):
        choose_operating_point(points, 0.9, "m")


def test_reliability_gives_the_error_its_bins_and_the_curve():
    reliability = Reliability()
    assert (reliability.error, reliability.bins(), reliability.precision_by_recall(0)) == (None, [], [])
    for probability, is_right in [(1, True), (0.9, False), (0.95, True), (0.25, True), (0, False)]:
        reliability.add(probability, is_right)
    expected = [(0, 0.1, 1, 0, 0), (0.2, 0.3, 1, 0.25, 1), (0.9, 1, 3, 0.95, 2 / 3)]
    assert reliability.bins() == list(map(pytest.approx, expected))
    assert reliability.error == pytest.approx((0.75 + 3 * (0.95 - 2 / 3)) / 5)
    curve = [(0.999, 0.1, 1), (0.95, 0.2, 1), (0.9, 0.2, 2 / 3), (0.25, 0.3, 0.75), (0, 0.3, 0.6)]
    assert reliability.precision_by_recall(10) == list(map(pytest.approx, curve))
