# Shards gradients and optimizer state, which matters for full fine-tuning of a preference model.
# Requires `pip install deepspeed`. docs/scale.md lists the test coverage.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: false
