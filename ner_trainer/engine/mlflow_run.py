"""MLflow with the methods of an Accelerate tracker.

Accelerate's own opens an experiment first, takes MLFLOW_RUN_ID out of the environment and ends the run, all of which
harm a run that belongs to an Azure ML or Databricks job. This one joins such a run and leaves it open.
"""

import os
import time
from typing import Any

LONGEST_VALUE = 499  # Azure's limit is not documented; below 500 is safe


class MlflowRun:
    def __init__(self, experiment: str) -> None:
        import mlflow

        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment)
        active = mlflow.active_run()  # it is per thread, so it is looked up here and not in `start`
        self.run_id = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self.is_own = not self.run_id

    def start(self) -> None:
        from mlflow import MlflowClient

        self.client = MlflowClient()
        if self.is_own:
            self.run_id = self.client.create_run(self._experiment_id()).info.run_id

    def store_init_configuration(self, options: dict[str, Any]) -> None:
        from mlflow.entities import Param

        # A restarted job has logged them already, and MLflow refuses to change one.
        logged = self.client.get_run(self.run_id).data.params
        new = [Param(name, str(value)[:LONGEST_VALUE]) for name, value in options.items() if name not in logged]
        self.client.log_batch(self.run_id, params=new)

    def log(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in values.items()])

    def finish(self, status: str = "FINISHED") -> None:
        if self.is_own:
            self.client.set_terminated(self.run_id, status)

    def _experiment_id(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        found = self.client.get_experiment_by_name(self.experiment)
        return str(found.experiment_id if found else self.client.create_experiment(self.experiment))
