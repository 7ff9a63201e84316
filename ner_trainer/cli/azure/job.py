import shlex
from argparse import Namespace
from pathlib import Path
from typing import get_args

from ner_trainer.azure.job import Job, Launcher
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
    parser.add_flag("pipeline", "Write a pipeline of three steps: check, train, and evaluate on test_file.")
    parser.add_flag("doctor", "Run `doctor` in place of training: the same nodes, launcher and environment, no data.")
    parser.add_flag("skip_checks", "Neither read the data nor forecast the memory.")
    parser.add_argument("--script", type=Path, metavar="FILE", help="Run this script, and pass it the options.")
    parser.add_argument("script_arguments", nargs="*", metavar="-- ARGUMENT", help="More arguments for the script.")
    parser.add_train_options()


def run(arguments: Namespace) -> None:
    if not arguments.vm_size:
        raise InputError("The job needs a VM size. Pass --vm_size, such as Standard_NC64as_T4_v3.")
    job = Job(
        config=config_from(arguments),
        size=vm_size_from(arguments),
        instance_count=arguments.instance_count,
        compute=arguments.compute,
        spot=arguments.spot,
        launcher=arguments.launcher,
        script=arguments.script,
        script_arguments=tuple(arguments.script_arguments),
        register=arguments.register,
        pipeline=arguments.pipeline,
        doctor=arguments.doctor,
    )
    with stdout_to_stderr():
        from ner_trainer.azure.folder import check_folder_is_free, write_job
        from ner_trainer.azure.preflight import check_job, warn_if_retired

        check_folder_is_free(arguments.out, overwrite=arguments.overwrite)
        warn_if_retired(job.size)
        if not (arguments.skip_checks or job.doctor):
            check_job(job)
        job_file = write_job(job, arguments.out, overwrite=arguments.overwrite)
    print(job_file)
    quoted = shlex.quote(str(job_file))
    log.info(
        f"{counted(job.instance_count, 'node')} of {job.size.gpus} x {job.size.gpu}. "
        f"Try it with `ner-trainer azure rehearse {quoted}{'' if job.doctor else ' --max_train_steps 3'}`, "
        f"then run it with `ner-trainer azure submit {quoted}`."
    )
