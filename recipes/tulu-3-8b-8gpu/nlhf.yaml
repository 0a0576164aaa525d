# NLHF on UltraFeedback, for eight 80 GB GPUs, with the judge from preference.yaml.
# Has not been run. docs/recipes.md explains these values.
# accelerate launch --config_file recipes/accelerate_configs/ddp.yaml scripts/train.py --config THIS_FILE
method: nlhf
model_name_or_path: allenai/Llama-3.1-Tulu-3-8B-SFT
preference_model: runs/tulu-3-8b-8gpu/preference
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
output_dir: runs/tulu-3-8b-8gpu/nlhf

temperature: 0.8
max_prompt_length: 512
max_completion_length: 512
lora_r: 32
warmup_steps: 0.1

num_markov_steps: 3
prompts_per_step: 20000
num_generations: 8
beta: 0.25
learning_rate: 5.0e-5
per_device_train_batch_size: 4
