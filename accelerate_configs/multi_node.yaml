# Two machines with eight GPUs each. Launch on every one, adding --machine_rank N and --main_process_ip HOST.
# num_processes counts the GPUs of all machines. They must share output_dir.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
mixed_precision: bf16
