"""Train under Spark's TorchDistributor, as on Databricks or Synapse.

    python examples/spark_torch_distributor.py 2 --train_file train.csv --output_dir out

The first argument is the number of processes, and the rest are options of `ner-trainer train`. In a notebook, paste
`fit` and the TorchDistributor line. To use the workers instead of the driver, pass `local_mode=False`, install
ner_trainer on each, and give paths that they all see.
"""

import sys
from typing import Any

import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession

from ner_trainer import TrainConfig, train
from ner_trainer.provisional import parse_options


def fit(config: TrainConfig) -> dict[str, Any]:
    """Spark calls this in every process, and hands back what rank 0 returns."""
    return train(config).metrics


if __name__ == "__main__":
    processes, config = int(sys.argv[1]), parse_options(sys.argv[2:])
    with SparkSession.builder.getOrCreate():
        metrics = TorchDistributor(processes, local_mode=True, use_gpu=torch.cuda.is_available()).run(fit, config)
    print(f"Trained on {metrics['train']['world_size']} processes. The model is in {config.output_dir}/model")
