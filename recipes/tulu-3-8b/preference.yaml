# The judge for this directory's recipes, trained on UltraFeedback, for one 80 GB GPU.
# Has not been run. docs/recipes.md explains these values.
model_name_or_path: allenai/Llama-3.1-Tulu-3-8B-SFT
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
eval_dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_test_split: test_prefs
output_dir: runs/tulu-3-8b/preference

max_length: 1536
num_train_epochs: 1
lora_r: 32
learning_rate: 1.0e-4
per_device_train_batch_size: 16
gradient_accumulation_steps: 8
activation_checkpointing: true
