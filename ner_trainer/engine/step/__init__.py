"""One rank's part of a step."""

from ner_trainer.engine.step.coupled import CoupledLockstepWorker, CoupledWorker
from ner_trainer.engine.step.lockstep import LockstepWorker
from ner_trainer.engine.step.worker import Worker

# By whether forward passes communicate, and whether the loss couples the examples.
WORKERS = {
    (False, False): Worker,
    (True, False): LockstepWorker,
    (False, True): CoupledWorker,
    (True, True): CoupledLockstepWorker,
}
