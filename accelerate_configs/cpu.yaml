# One process on all cores. With AVX512-BF16 or AMX, add --precision bf16 to the train command.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
mixed_precision: "no"
