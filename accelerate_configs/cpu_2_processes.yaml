# MULTI_GPU with the GPUs hidden: it is the only type for which the launcher starts several processes without MPI.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: -1,-1
