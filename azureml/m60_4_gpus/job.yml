# Written by `ner-trainer azure job`.
$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
type: command
experiment_name: ner_trainer
tags:
  vm_size: Standard_NV48s_v3
code: code
command: >-
  accelerate launch --config_file accelerate.yaml
  --main_process_ip 127.0.0.1
  --main_process_port 0
  -m ner_trainer
  --train_file '${{inputs.train_file}}'
  --validation_file '${{inputs.validation_file}}'
  --test_file '${{inputs.test_file}}'
  --model_name_or_path google-bert/bert-base-cased
  --batch_size 128
  --mixed_precision no
  --output_dir '${{outputs.run}}'
  --checkpoint_dir '${{outputs.checkpoints}}'
  --model_output '${{outputs.model}}'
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
environment:
  image: mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04
  conda_file: environment.yml
resources:
  instance_count: 1
  instance_type: Standard_NV48s_v3
distribution:
  type: pytorch
  process_count_per_instance: 1
environment_variables:
  NER_TRAINER_EXPECTED_WORLD_SIZE: '4'
  NER_TRAINER_REQUIRE_GPU: '1'
  NER_TRAINER_JOB: command
