import random

import pytest
import torch

from ner_trainer.engine import ddp


@pytest.mark.floors
def test_the_scale_follows_torchs_grad_scaler(monkeypatch):
    monkeypatch.setattr(ddp, "SCALE_GROWTH_INTERVAL", 3)
    ours, theirs = ddp.LossScale(torch.device("cpu")), torch.amp.GradScaler("cpu", growth_interval=3)
    weight, chance, scales = torch.nn.Parameter(torch.zeros(())), random.Random(0), set()
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in range(100):
        overflowed = chance.random() < (0.1 if step < 50 else 0.7)
        theirs.scale(weight * (torch.inf if overflowed else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        optimizer.zero_grad()
        ours.update(torch.tensor(overflowed))
        assert ours.state() == {"scale": theirs.get_scale(), "good_steps": theirs.state_dict()["_growth_tracker"]}
        scales.add(theirs.get_scale())
    assert min(scales) < ddp.INITIAL_LOSS_SCALE < max(scales)
