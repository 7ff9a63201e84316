PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
SAMPLE := ner_trainer/sample
DEMO := outputs/demo

.PHONY: demo install test test-slow test-all lint

demo: $(VENV)/installed
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		--num_cpu_threads_per_process $$(getconf _NPROCESSORS_ONLN) -m ner_trainer \
		--train_file $(SAMPLE)/train.csv --validation_file $(SAMPLE)/validation.csv --test_file $(SAMPLE)/test.csv \
		--model_name_or_path sentence-transformers/all-MiniLM-L6-v2 --learning_rate 2e-4 --batch_size 16 --epochs 4 \
		--output_dir $(DEMO) --overwrite_output_dir
	$(BIN)/ner-trainer predict $(DEMO)/model --text "Ada Lovelace, who works for Marlin Engines, lives in Thornwick."

install: $(VENV)/installed

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed-all
	$(PYTEST) -m slow

test-all: test test-slow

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
	$(PIP) --editable ".[dev,azure,lora]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed-dev
	$(PIP) --editable ".[deepspeed,mlflow,onnx]" pyspark
	touch $@
