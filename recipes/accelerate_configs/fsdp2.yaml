# The policy's frozen layers are sharded: throughout with use_vllm, and otherwise only during distillation.
# mchf-llm applies the sharding itself, and ignores the other fields of fsdp_config.
# docs/scale.md lists the test coverage.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
