import shlex
from argparse import Namespace
from pathlib import Path
from typing import get_args

from ner_trainer.azure.job import Job, Launcher, ModelFormat
from ner_trainer.cli.azure.sweep import add_sweep_arguments, sweep_from
from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.plan import add_hardware_arguments, vm_size_from
from ner_trainer.cli.printing import stdout_to_stderr
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    parser.add_flag("overwrite", "Replace the job that the folder holds.")
    add_hardware_arguments(parser)
    parser.add_argument("--compute", metavar="NAME", help="A cluster of that VM size. Default: serverless.")
    parser.add_flag("spot", "Use serverless spot nodes, which cost less and may be pre-empted.")
    parser.add_argument(
        "--launcher",
        choices=get_args(Launcher),
        default="accelerate",
        help="accelerate (the default): `accelerate launch` once a node. pytorch, mpi: plain `python` once a GPU.",
    )
    parser.add_argument("--register", metavar="NAME[:VERSION]", help="Register the model in the workspace.")
    parser.add_argument(
        "--register_format",
        choices=get_args(ModelFormat),
        default="custom",
        help="custom (the default): the output folder. mlflow: an MLflow model, which Azure deploys with no code.",
    )
    parser.add_argument(
        "--environment",
        metavar="E",
        help="A registered or curated environment (azureml:...), or an image. Default: Azure builds one.",
    )
    parser.add_argument(
        "--identity", metavar="user|managed[:CLIENT_ID]", help="Who reads the inputs and writes the outputs."
    )
    parser.add_flag("pipeline", "Write a pipeline of three steps: check, train, and evaluate on test_file.")
    parser.add_flag("doctor", "Run `doctor` in place of training: the same nodes, launcher and environment, no data.")
    parser.add_flag("skip_checks", "Neither read the data nor forecast the memory.")
    parser.add_argument("--script", type=Path, metavar="FILE", help="Run this script, and pass it the options.")
    parser.add_argument("script_arguments", nargs="*", metavar="-- ARGUMENT", help="More arguments for the script.")
    add_sweep_arguments(parser)
    parser.add_train_options()


def run(arguments: Namespace) -> None:
    if not arguments.vm_size:
        raise InputError("The job needs a VM size. Pass --vm_size, such as Standard_NC64as_T4_v3.")
    config = config_from(arguments)
    job = Job(
        config=config,
        size=vm_size_from(arguments),
        instance_count=arguments.instance_count,
        compute=arguments.compute,
        spot=arguments.spot,
        launcher=arguments.launcher,
        script=arguments.script,
        script_arguments=tuple(arguments.script_arguments),
        register=arguments.register,
        register_format=arguments.register_format,
        environment=arguments.environment,
        identity=arguments.identity,
        sweep=sweep_from(arguments, config),
        pipeline=arguments.pipeline,
        doctor=arguments.doctor,
    )
    with stdout_to_stderr():
        from ner_trainer.azure.folder import check_folder_is_free, write_job
        from ner_trainer.azure.preflight import check_job, warn_if_retired, warn_of_what_a_job_lacks

        check_folder_is_free(arguments.out, overwrite=arguments.overwrite)
        warn_if_retired(job.size)
        warn_of_what_a_job_lacks(job)
        if not (arguments.skip_checks or job.doctor):
            check_job(job)
        job_file = write_job(job, arguments.out, overwrite=arguments.overwrite)
    print(job_file)
    quoted = shlex.quote(str(job_file))
    trials = f"{counted(job.sweep.trials, 'trial')}, each on " if job.sweep else ""
    log.info(
        f"{trials}{counted(job.instance_count, 'node')} of {job.size.gpus} x {job.size.gpu}. "
        f"Try it with `ner-trainer azure rehearse {quoted}{'' if job.doctor else ' --max_train_steps 3'}`, "
        f"then run it with `ner-trainer azure submit {quoted}`."
    )
