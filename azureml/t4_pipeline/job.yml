# Written by `ner-trainer azure job`.
$schema: https://azuremlschemas.azureedge.net/latest/pipelineJob.schema.json
type: pipeline
experiment_name: ner_trainer
tags:
  vm_size: Standard_NC4as_T4_v3
settings:
  default_compute: azureml:serverless
  force_rerun: true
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
    name: ner-sample
  run:
    type: uri_folder
    mode: rw_mount
  checkpoints:
    type: uri_folder
    mode: rw_mount
    path: azureml://datastores/${{default_datastore}}/paths/ner_trainer/checkpoints/${{name}}
  scores:
    type: uri_folder
jobs:
  check:
    type: command
    code: code
    command: >-
      python -m ner_trainer check
      '${{inputs.train_file}}'
      '${{inputs.validation_file}}'
      '${{inputs.test_file}}'
      && touch '${{outputs.checked}}/passed'
    inputs:
      train_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.train_file}}
      validation_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.validation_file}}
      test_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.test_file}}
    outputs:
      checked:
        type: uri_folder
    environment:
      image: mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04
      conda_file: environment.yml
    resources:
      instance_count: 1
      instance_type: Standard_NC4as_T4_v3
  train:
    type: command
    code: code
    command: >-
      accelerate launch --config_file accelerate.yaml
      --main_process_ip 127.0.0.1
      --main_process_port 0
      -m ner_trainer
      --train_file '${{inputs.train_file}}'
      --validation_file '${{inputs.validation_file}}'
      --test_file '${{inputs.test_file}}'
      --mixed_precision auto
      --output_dir '${{outputs.run}}'
      --checkpoint_dir '${{outputs.checkpoints}}'
      --model_output '${{outputs.model}}'
    inputs:
      train_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.train_file}}
      validation_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.validation_file}}
      test_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.test_file}}
      checked:
        type: uri_folder
        mode: download
        path: ${{parent.jobs.check.outputs.checked}}
    outputs:
      model:
        type: custom_model
        mode: rw_mount
        path: ${{parent.outputs.model}}
      run:
        type: uri_folder
        mode: rw_mount
        path: ${{parent.outputs.run}}
      checkpoints:
        type: uri_folder
        mode: rw_mount
        path: ${{parent.outputs.checkpoints}}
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
      NER_TRAINER_JOB: pipeline
      PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  evaluate:
    type: command
    code: code
    command: >-
      python -m ner_trainer evaluate
      '${{inputs.run}}/model'
      '${{inputs.test_file}}'
      --mixed_precision auto
      --json > '${{outputs.scores}}/scores.json'
    inputs:
      test_file:
        type: uri_file
        mode: download
        path: ${{parent.inputs.test_file}}
      run:
        type: uri_folder
        mode: download
        path: ${{parent.jobs.train.outputs.run}}
    outputs:
      scores:
        type: uri_folder
        path: ${{parent.outputs.scores}}
    environment:
      image: mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04
      conda_file: environment.yml
    resources:
      instance_count: 1
      instance_type: Standard_NC4as_T4_v3
