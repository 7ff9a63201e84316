# Written by `ner-trainer azure job`.
$schema: https://azuremlschemas.azureedge.net/latest/sweepJob.schema.json
type: sweep
experiment_name: ner_trainer
tags:
  vm_size: Standard_NC64as_T4_v3
sampling_algorithm:
  type: random
  seed: 42
search_space:
  learning_rate:
    type: loguniform
    min_value: -11.512925464970229
    max_value: -9.210340371976182
  batch_size:
    type: choice
    values:
    - 16
    - 32
objective:
  primary_metric: best_validation_f1
  goal: maximize
limits:
  max_total_trials: 8
  max_concurrent_trials: 4
inputs:
  train_file:
    type: uri_file
    path: inputs/train_file/train.csv
    mode: download
  validation_file:
    type: uri_file
    path: inputs/validation_file/validation.csv
    mode: download
  test_file:
    type: uri_file
    path: inputs/test_file/test.csv
    mode: download
outputs:
  model:
    type: custom_model
    mode: rw_mount
  run:
    type: uri_folder
    mode: rw_mount
  checkpoints:
    type: uri_folder
    mode: rw_mount
    path: azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints/${{name}}
trial:
  code: code
  command: >-
    accelerate launch --config_file accelerate.yaml
    --main_process_ip 127.0.0.1
    --main_process_port 0
    -m ner_trainer
    --train_file '${{inputs.train_file}}'
    --validation_file '${{inputs.validation_file}}'
    --test_file '${{inputs.test_file}}'
    --batch_size ${{search_space.batch_size}}
    --learning_rate ${{search_space.learning_rate}}
    --mixed_precision auto
    --output_dir '${{outputs.run}}'
    --checkpoint_dir '${{outputs.checkpoints}}'/$AZUREML_RUN_ID
    --model_output '${{outputs.model}}'
  environment:
    image: mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04
    conda_file: environment.yml
  resources:
    instance_count: 1
    instance_type: Standard_NC64as_T4_v3
  distribution:
    type: pytorch
    process_count_per_instance: 1
  environment_variables:
    NER_TRAINER_EXPECTED_WORLD_SIZE: '4'
    NER_TRAINER_REQUIRE_GPU: '1'
    NER_TRAINER_JOB: sweep
    PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
