"""setup.cfg, the constraints and the code agree on what is needed."""

import ast
import sys
from configparser import ConfigParser
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ner_trainer.commands.doctor import FLOORS
from ner_trainer.runtime.platform import BUILDS
from ner_trainer.serving.bundle import ALWAYS_NEEDED, INFERENCE_SERVER, ONNX_RUNTIME, declared_requirements
from tests.support.commands import ROOT

SETUP = ConfigParser()
SETUP.read(ROOT / "setup.cfg")
# The packages that extras bring under another name.
BROUGHT = {"azure": "azure-ai-ml", "mlflow": "azureml-mlflow"}


def requirements(text):
    lines = (line for line in text.strip().splitlines() if not line.startswith("#"))
    return {canonicalize_name(found.name): found.specifier for found in map(Requirement, lines)}


def version(specifiers, operator):
    return Version(Version(next(item.version for item in specifiers if item.operator == operator)).base_version)


REQUIRED = requirements(SETUP["options"]["install_requires"])
PINNED, OLDEST = (requirements((ROOT / name).read_text()) for name in ("constraints.txt", "constraints-floors.txt"))


@pytest.mark.parametrize("name", REQUIRED)
def test_each_requirement_is_tested_at_its_floor_and_at_its_pin(name):
    assert version(OLDEST[name], "==") == version(REQUIRED[name], ">=")
    assert version(PINNED[name], "==") in REQUIRED[name]


def test_doctor_knows_the_floors():
    assert {name: Version(floor) for name, floor in FLOORS.items()} == {
        name: version(REQUIRED[name], ">=") for name in FLOORS
    }


def test_a_served_model_gets_what_is_declared():
    assert set(map(canonicalize_name, ALWAYS_NEEDED)) == set(REQUIRED)
    assert declared_requirements()["endpoint"] == [INFERENCE_SERVER]
    assert ONNX_RUNTIME in declared_requirements()["onnx"]


def test_jobs_get_a_torch_that_is_tested():
    assert {Version(build.version) for build in BUILDS.values()} == {
        version(pins["torch"], "==") for pins in (PINNED, OLDEST)
    }


@pytest.mark.parametrize("build", ["2.7.0+cu126", "2.7.0a0+7c8ec84dab.nv25.3", "2.13.0a0+git1234", "2.14.1"])
def test_a_platforms_torch_satisfies_pip(build):
    assert REQUIRED["torch"].contains(build, prereleases=True)


def test_all_that_is_imported_is_declared():
    extras = (text for name, text in SETUP["options.extras_require"].items() if name not in ("test", "dev"))
    declared, providers = {*REQUIRED, *requirements("".join(extras))}, metadata.packages_distributions()
    imported = set()
    for path in (ROOT / "ner_trainer").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    assert "torch" in imported
    for module in imported - sys.stdlib_module_names - {"ner_trainer"}:
        assert declared & set(map(canonicalize_name, [BROUGHT.get(module, module), *providers.get(module, [])])), module
