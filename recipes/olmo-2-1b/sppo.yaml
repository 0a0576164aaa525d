# SPPO on UltraFeedback, for one 40 GB GPU, with the judge from preference.yaml.
# Has not been run. docs/recipes.md explains these values.
method: sppo
model_name_or_path: allenai/OLMo-2-0425-1B-SFT
preference_model: runs/olmo-2-1b/preference
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
output_dir: runs/olmo-2-1b/sppo

temperature: 0.8
max_prompt_length: 512
max_completion_length: 512
lora_r: 32
warmup_steps: 0.1

num_markov_steps: 3
prompts_per_step: 4096
num_generations: 8
beta: 0.25
learning_rate: 5.0e-5
per_device_train_batch_size: 16
