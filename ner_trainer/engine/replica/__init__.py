"""One rank's model, gradients and optimizer, under each sharding."""

from ner_trainer.config import Sharding
from ner_trainer.engine.replica.ddp import Replica


def replica_class(sharding: Sharding) -> type[Replica]:
    """Imported on demand, as each brings a large part of torch or DeepSpeed with it."""
    if sharding == "none":
        return Replica
    if sharding == "optimizer":
        from ner_trainer.engine.replica.zero1 import Zero1Replica

        return Zero1Replica
    if sharding == "fsdp":
        from ner_trainer.engine.replica.fsdp import FsdpReplica

        return FsdpReplica
    from ner_trainer.engine.replica.deepspeed import Zero2Replica, Zero3Replica

    return Zero2Replica if sharding == "zero2" else Zero3Replica
