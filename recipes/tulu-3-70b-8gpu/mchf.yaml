# MCHF on UltraFeedback, for eight 80 GB GPUs, with the judge from ../tulu-3-8b-8gpu/preference.yaml. It needs vLLM.
# Has not been run. docs/scale.md has its memory estimate, and docs/recipes.md explains the other values.
# accelerate launch --config_file recipes/accelerate_configs/fsdp2.yaml scripts/train.py --config THIS_FILE
method: mchf
model_name_or_path: allenai/Llama-3.1-Tulu-3-70B-SFT
preference_model: runs/tulu-3-8b-8gpu/preference
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
output_dir: runs/tulu-3-70b-8gpu/mchf

use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 8
vllm_gpu_memory_utilization: 0.45
vllm_enable_sleep_mode: true
activation_checkpointing: true
tokens_per_pass: 8192

temperature: 0.8
max_prompt_length: 512
max_completion_length: 512
lora_r: 16
warmup_steps: 0.1

num_markov_steps: 3
prompts_per_step: 10000
num_generations: 8
beta: 0.25
learning_rate: 5.0e-5
per_device_train_batch_size: 4
