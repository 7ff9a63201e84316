# Written by `ner-trainer azure job`.
$schema: https://azuremlschemas.azureedge.net/latest/commandJob.schema.json
type: command
experiment_name: ner_trainer
tags:
  vm_size: Standard_NC4as_T4_v3
code: code
command: >-
  accelerate launch --config_file accelerate.yaml
  --main_process_ip 127.0.0.1
  --main_process_port 0
  -m ner_trainer
  --train_file '${{inputs.train_file}}'
  --mixed_precision auto
  --output_dir '${{outputs.model}}'
  --checkpoint_dir '${{outputs.checkpoints}}'
inputs:
  train_file:
    type: uri_folder
    path: inputs/train_file
    mode: download
outputs:
  model:
    type: custom_model
    mode: rw_mount
    name: ner
  checkpoints:
    type: uri_folder
    mode: rw_mount
    path: azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints/c78d17d7d0d33b70
environment:
  image: mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04
  conda_file: environment.yml
resources:
  instance_count: 1
  instance_type: Standard_NC4as_T4_v3
distribution:
  type: pytorch
  process_count_per_instance: 1
environment_variables:
  NER_TRAINER_EXPECTED_WORLD_SIZE: '1'
  NER_TRAINER_REQUIRE_GPU: '1'
  NER_TRAINER_JOB: command
