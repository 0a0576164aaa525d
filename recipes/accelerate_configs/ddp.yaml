# Every GPU holds an unsharded model. The fastest choice if that fits, and the only one for dpo and rloo.
# docs/scale.md lists the test coverage.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
