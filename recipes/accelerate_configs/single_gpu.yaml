# One GPU. Equivalent to `mchf train` without a launcher.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: bf16
