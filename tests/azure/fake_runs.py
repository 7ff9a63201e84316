"""Jobs as Azure runs them: a log that grows to the last moment, child runs, and outputs that become assets."""

from dataclasses import dataclass, field

from tests.azure.fake_storage import SIGNED_BY_THE_SERVICE

POLLS = 3  # a job ends when it has been asked for so many times
ASSET_TYPES = {"custom_model": "CustomModel", "mlflow_model": "MLFlowModel", "uri_folder": "UriFolder"}


@dataclass
class Run:
    name: str
    title: str
    log_name: str
    log: str
    final_status: str = "Completed"
    error: str | None = None
    outputs: dict = field(default_factory=dict)  # name: (type, path in the datastore)
    children: list = field(default_factory=list)
    polls: int = 0

    @property
    def status(self):
        return "Queued" if self.polls == 0 else "Running" if self.polls < POLLS else self.final_status

    def advance(self, storage):
        self.polls += 1
        text = self.log.encode()
        shown = text if self.polls >= POLLS else text[: len(text) * self.polls // POLLS]  # perhaps in mid-letter
        storage.blobs[self.log_blob] = shown
        for child in self.children:
            child.advance(storage)

    @property
    def log_blob(self):
        return f"artifacts/ExperimentRun/dcid.{self.name}/{self.log_name}"

    def details(self, host):
        logs = {self.log_name: self.log_blob, "user_logs/std_log_process_1.txt": "artifacts/another-rank"}
        signed = {name: f"https://{host}/storage/{blob}?{SIGNED_BY_THE_SERVICE}" for name, blob in logs.items()}
        details = {"runId": self.name, "status": self.status, "logFiles": signed if self.polls else {}}
        failed = self.error and self.polls >= POLLS
        return details | ({"error": {"error": {"message": self.error}}} if failed else {})

    def summary(self):
        return {"runId": self.name, "displayName": self.title, "status": self.status, "properties": {}, "tags": {}}

    def assets(self):
        """By the output's name: its ID, type and path."""
        place = "azureml://locations/here/workspaces/1/{}/azureml_{}_output_{}/versions/1"
        return {
            name: (place.format("data" if kind == "UriFolder" else "models", self.name, name), kind, path)
            for name, (kind, path) in self.outputs.items()
        }


def start_run(name, job, azure):
    """Only the run that trains writes the model. A pipeline's or a sweep's own log says nothing of it."""

    name_in_paths = name if job["jobType"] == "Sweep" and azure.trials_share_a_name else None

    def training(run_name, title, files, **ending):
        run = Run(run_name, title, "user_logs/std_log_process_0.txt", azure.log, **ending)
        for output, port in job.get("outputs", {}).items():
            stated = (port.get("uri") or "").partition("/paths/")[2].replace("${{name}}", name_in_paths or run_name)
            run.outputs[output] = ASSET_TYPES[port["jobOutputType"]], stated or f"azureml/{run_name}/{output}"
        for output in {"model", "run"} & run.outputs.keys():
            folder, is_apart = run.outputs[output][1].rstrip("/"), output == "model" and "run" in run.outputs
            if f"outputs.{output}}}}}'/$AZUREML_RUN_ID" in job.get("trial", {}).get("command", ""):
                folder += f"/{run_name}"
            written = {file: data for file, data in files.items() if file.startswith("model/") or not is_apart}
            azure.storage.blobs |= {f"data/{folder}/{file}": data for file, data in written.items()}
            azure.storage.blobs[f"data/{folder}_2/other"] = b"of another output"
        return run

    ending = {"final_status": azure.final_status, "error": azure.error}
    if job["jobType"] == "Command":
        return training(name, name, azure.model_files, **ending)
    if job["jobType"] == "Pipeline":
        train = training("7f3a-guid", "train", azure.model_files, **ending)
        check = Run("1c9e-guid", "check", "user_logs/std_log.txt", "Faults: none\n")
        error = azure.error and "Pipeline has failed child jobs."
        log = "logs/azureml/executionlogs.txt", "Submitting 1 runs\n"
        if azure.comparison is None:
            return Run(name, name, *log, azure.final_status, error, train.outputs, [train, check])
        train.final_status, train.error = "Completed", None
        gate = Run("5b2d-guid", "gate", "user_logs/std_log.txt", "Running A\n", **ending)
        gate.outputs["comparison"] = train.outputs.pop("comparison")[0], f"azureml/{gate.name}/comparison"
        azure.storage.blobs[f"data/azureml/{gate.name}/comparison/comparison.json"] = azure.comparison
        return Run(name, name, *log, azure.final_status, error, train.outputs | gate.outputs, [gate, train, check])
    losers = dict.fromkeys(azure.model_files, b"a loser")
    trials = [
        training(f"{name}_{n}", f"trial_{n}", azure.model_files if n == 1 else losers, **ending) for n in (2, 1, 0)
    ]
    # The oldest child is no trial: it builds the image.
    preparation = Run(f"{name}_preparation", "preparation", "azureml-logs/20_image_build_log.txt", "Step 1/9\n")
    log = "azureml-logs/hyperdrive.txt", "[SCHEDULER] Scheduling\n"
    return Run(name, name, *log, azure.final_status, children=[*trials, preparation])
