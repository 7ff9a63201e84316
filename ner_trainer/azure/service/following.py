"""Show a job's log until it ends. Only the status decides the outcome: trouble with the log is a warning."""

import re
import time
from collections.abc import Iterable
from typing import Any

from azure.ai.ml import MLClient
from azure.core.exceptions import AzureError

from ner_trainer.azure.service import history
from ner_trainer.azure.service.outages import retrying
from ner_trainer.azure.service.refusals import QUOTA_ADVICE, one_line, storage_advice
from ner_trainer.console import log
from ner_trainer.errors import TrainingError, first_line

FINAL_STATUSES = ("Completed", "Failed", "Canceled", "NotResponding", "Paused")
POLL_SECONDS = 10
# The image's build, the first process, and a pipeline's or a sweep's own account of its children.
SHOWN_LOG = re.compile(
    r"azureml-logs/(?:20_image_build_log|70_driver_log(?:_0)?|hyperdrive)\.txt"
    r"|user_logs/std_log\D*0*\.txt|logs/azureml/executionlogs\.txt"
)


def wait_for(client: MLClient, name: str) -> Any:
    """Returns the job if it completes, and else raises."""
    goes_on = f"The job goes on. Follow it with `ner-trainer azure follow {name}`, or end it with `az ml job cancel`."
    watcher = _Watcher(client)
    try:
        while True:
            job = retrying(lambda: client.jobs.get(name))
            watcher.show(job)  # after the status, so that the log of a job that has ended is whole
            if (status := _status(job)) in FINAL_STATUSES:
                break
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        log.warning(goes_on)
        raise
    except AzureError as error:
        raise TrainingError(f"Lost touch with Azure ({first_line(error)}). {goes_on}") from error
    if status != "Completed":
        said = " ".join(dict.fromkeys(watcher.errors.values()))
        advice = QUOTA_ADVICE if "quota" in said.lower() else "Its logs are under Outputs + logs in the studio."
        raise TrainingError(" ".join(filter(None, (f"The job {name} ended as {status}.", said, advice))))
    return job


def _status(job: Any) -> str:
    return str(getattr(job.status, "value", job.status))  # an enum, for the statuses that the SDK knows


def _is_trial(name: str, sweep: str, logs: Iterable[str]) -> bool:
    """Tell a sweep's trial from the child that prepares its image: by its name, or else by its having a user's log."""
    if name.startswith(f"{sweep}_"):
        return name.removeprefix(f"{sweep}_").isdigit()
    return any(file.startswith("user_logs/") for file in logs)


class _Watcher:
    def __init__(self, client: MLClient) -> None:
        self.client = client
        self.statuses: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        self.shown: dict[tuple[str, str], str] = {}  # the text so far, by job and file
        self.heading: tuple[str, str] | None = None
        self.read_to_the_end: set[str] = set()
        self.trials: list[str] = []  # a sweep's. They run side by side, so only the first one's log is shown
        self.has_warned = False

    def show(self, job: Any) -> None:
        runs = [job]
        try:
            if job.type in ("pipeline", "sweep"):  # newest first
                runs += reversed([child for child in self.client.jobs.list(parent_job_name=job.name) if child])
        except Exception as error:
            self._warn(error)
        for run in (*runs[1:], job):
            title = str(job.name if run is job else run.display_name or run.name)
            try:
                self._read(run, title, sweep=job.name if job.type == "sweep" and run is not job else None)
            except Exception as error:
                self._warn(error)
            if self.statuses.get(run.name) != (status := _status(run)):
                self.statuses[run.name] = status
                log.info(f"{title}: {status}")

    def _read(self, run: Any, title: str, sweep: str | None) -> None:
        """Show what is new in a run's log. `sweep` names its parent, if that is one."""
        has_ended = _status(run) in FINAL_STATUSES
        if run.name in self.read_to_the_end or (run.name in self.trials[1:] and _status(run) != "Failed"):
            return
        details = history.details_of(self.client, run.name)
        if sweep and run.name not in self.trials and _is_trial(run.name, sweep, details.logs):
            self.trials.append(run.name)
        is_quiet = run.name in self.trials[1:]
        if details.error:
            self.errors[run.name] = one_line(details.error)
        for file in [] if is_quiet else sorted(filter(SHOWN_LOG.fullmatch, details.logs)):
            text = history.read_log(self.client, details.logs[file])
            self._print((run.name, file), title, text if has_ended else text[: text.rfind("\n") + 1])
        if has_ended:
            self.read_to_the_end.add(run.name)

    def _print(self, key: tuple[str, str], title: str, text: str) -> None:
        before = self.shown.get(key, "")
        if new := text.removeprefix(before):  # a job that was pre-empted writes its log anew
            if self.heading != key:
                print(f"--- {title}: {key[1]}")
            print(new.removesuffix("\n"), flush=True)
            self.shown[key], self.heading = text, key

    def _warn(self, error: Exception) -> None:
        if isinstance(error, BrokenPipeError):
            raise error
        if not self.has_warned:
            cause = re.sub(r"\?\S+", "", first_line(error)).rstrip(".")  # less the signature of a log's address
            advice = storage_advice(error, "Reader") or "It is under Outputs + logs in the studio."
            log.warning(f"The log cannot be read ({cause}). {advice} Still waiting for the job to end.")
        self.has_warned = True
