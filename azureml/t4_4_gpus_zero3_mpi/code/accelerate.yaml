compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
mixed_precision: fp16
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
