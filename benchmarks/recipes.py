"""Validation F1 of a small model with averaged weights or layer-wise decay, and of a base model at other rates."""

import argparse
import json
from functools import partial
from statistics import mean
from unittest.mock import patch

import torch
from few_labels import BASE, SMALL, add_corpus_options, base_model, f1_of, prepare, trained

from ner_trainer.engine.loop import Loop

MOMENTUM = 0.98  # of the moving average, which so spans a sixth of a run of 300 steps


def averaged(work, seed):
    """One run gives all three, since an average does not change training."""
    result, averages, train_step, validate = work / f"averaged-{seed}.json", {}, Loop.train_step, Loop.validate

    def step_and_average(loop, stop_request):
        queued, half = train_step(loop, stop_request), loop.total_steps // 2
        shares = {"moving average": 1 - MOMENTUM, "mean of the last half": 1 / max(1, loop.state.step - half)}
        weights = [weight.detach() for weight in loop.replica.model.parameters()]
        for name, share in shares.items():
            if name not in averages:
                averages[name] = [weight.clone() for weight in weights]
            torch._foreach_lerp_(averages[name], weights, share)
        return queued

    def validate_each(loop):
        weights, scores = [weight.detach() for weight in loop.replica.model.parameters()], {}
        for name, values in (averages | {"the last weights": [weight.clone() for weight in weights]}).items():
            torch._foreach_copy_(weights, values)
            scores[name] = 100 * loop.evaluate("validation").scores["f1"]
        result.write_text(json.dumps(scores))
        return validate(loop)

    with patch.object(Loop, "train_step", step_and_average), patch.object(Loop, "validate", validate_each):
        trained(work, f"averaged-{seed}", model_name_or_path=SMALL, layer_lr_decay=1, seed=seed)
    return json.loads(result.read_text())


def layer_wise(work, seed):
    run = trained(work, f"small-{seed}", model_name_or_path=SMALL, seed=seed)
    return {"layer-wise decay, the default": f1_of(run, "validation")}


def base_rate(work, seed, rate):
    run = base_model(work, seed, **{"learning_rate": rate} if rate else {})
    return {f"{BASE} at {rate or 'its default rate'}": f1_of(run, "validation")}


TRIALS = {
    "averaging": averaged,
    "layer-wise": layer_wise,
    "base": partial(base_rate, rate=None),
    "base-higher": partial(base_rate, rate=1e-4),
    "base-lower": partial(base_rate, rate=2.5e-5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_corpus_options(parser)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    options = parser.parse_args()
    prepare(options)
    for trial in options.trials:
        runs = [TRIALS[trial](options.work, seed) for seed in options.seeds]
        for name in runs[0]:
            scores = [run[name] for run in runs]
            print(f"{name}: {mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})", flush=True)


if __name__ == "__main__":
    main()
