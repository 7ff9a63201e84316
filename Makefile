PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist worksteal
FLOORS := .venv-floors
FLOORS_PYTHON ?= python3.10
SAMPLE := ner_trainer/sample
DEMO := outputs/demo

.PHONY: demo install test test-distributed test-slow test-long test-floors test-mltable test-all test-exhaustive gpu-check lint

demo: $(VENV)/installed
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		--num_cpu_threads_per_process $$(getconf _NPROCESSORS_ONLN) -m ner_trainer \
		--train_file $(SAMPLE)/train.csv --validation_file $(SAMPLE)/validation.csv --test_file $(SAMPLE)/test.csv \
		--model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --learning_rate 2e-4 --batch_size 16 --epochs 4 \
		--output_dir $(DEMO) --overwrite_output_dir
	$(BIN)/ner-trainer predict $(DEMO)/model --text "Ada Lovelace, who works for Marlin Engines, lives in Thornwick."

install: $(VENV)/installed

test: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST) -m "not (distributed or slow or exhaustive)"

test-distributed: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST) -m "distributed and not (slow or exhaustive)"

test-slow: $(VENV)/installed-all
	$(BIN)/python $(PYTEST) -m "slow and not exhaustive"

# Those two in one run, which collects the tests once and keeps both workers busy.
test-long: $(VENV)/installed-all
	$(BIN)/python $(PYTEST) -m "(distributed or slow) and not exhaustive"

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/python $(PYTEST) -m "floors and not (slow or exhaustive)" $$(grep -rlw floors tests --include "test_*.py")

# mltable needs a pyarrow between the floor and the pin, so it lies over the environment, in a folder of its own.
test-mltable: $(VENV)/installed-mltable
	PYTHONPATH=$(abspath $(VENV)/mltable) $(BIN)/python -m pytest tests/azure/test_mltable.py

test-all: test test-long test-floors test-mltable

test-exhaustive: $(VENV)/installed-all
	$(BIN)/python $(PYTEST) -m exhaustive

# It installs nothing: the point is to check the environment that is there.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py outputs/gpu-check.md

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) --editable ".[dev,azure,documents,lora]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed-dev
	$(PIP) --editable ".[azure,deepspeed,endpoint,mlflow,onnx,presidio,spacy]" ipykernel nbclient pyspark
	touch $@

$(VENV)/installed-mltable: $(VENV)/installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/mltable mltable==1.7.0
	$(BIN)/python -c "import sys; sys.path.insert(0, '$(VENV)/mltable'); import mltable"
	touch $@

$(FLOORS)/installed: setup.cfg constraints-floors.txt
	$(FLOORS_PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet --constraint constraints-floors.txt --editable ".[test,azure,documents,lora]"
	touch $@
