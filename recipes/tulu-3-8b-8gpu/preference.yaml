# The judge for this directory's recipes, trained on UltraFeedback, for eight 80 GB GPUs.
# Has not been run. docs/recipes.md explains these values.
# accelerate launch --config_file recipes/accelerate_configs/ddp.yaml scripts/train_preference.py --config THIS_FILE
model_name_or_path: allenai/Llama-3.1-Tulu-3-8B-SFT
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
eval_dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_test_split: test_prefs
output_dir: runs/tulu-3-8b-8gpu/preference

max_length: 1536
num_train_epochs: 1
lora_r: 32
learning_rate: 1.0e-4
per_device_train_batch_size: 16
gradient_accumulation_steps: 1
activation_checkpointing: true
