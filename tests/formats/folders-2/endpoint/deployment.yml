$schema: https://azuremlschemas.azureedge.net/latest/managedOnlineDeployment.schema.json
name: blue
endpoint_name: tagger
model: azureml:ner:1
code_configuration:
  code: code
  scoring_script: score.py
environment:
  image: mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04
  conda_file: environment.yml
environment_variables:
  NER_TRAINER_MAX_TEXTS: '100'
  NER_TRAINER_MAX_CHARACTERS: '20000'
  WORKER_COUNT: '1'
  SCORING_TIMEOUT_MS: '90000'
  HF_HUB_OFFLINE: '1'
instance_type: Standard_D4as_v4
instance_count: 1
request_settings:
  request_timeout_ms: 90000
  max_concurrent_requests_per_instance: 1
liveness_probe:
  initial_delay: 10
  period: 30
  timeout: 30
  failure_threshold: 30
readiness_probe:
  initial_delay: 10
  period: 30
  timeout: 30
  failure_threshold: 30
