# DDP on two nodes with eight GPUs each, which must share output_dir. Has not been run.
# Pass --machine_rank and --main_process_ip on each node, as scripts/train.slurm does.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
