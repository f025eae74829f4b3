# One process for each GPU of one machine. For another count, add --num_processes N to the launch command.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
mixed_precision: bf16
