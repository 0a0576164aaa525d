# The judge for this directory's recipes, trained on UltraFeedback, for one 40 GB GPU.
# Has not been run. docs/recipes.md explains these values.
model_name_or_path: allenai/OLMo-2-0425-1B-SFT
dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
eval_dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_test_split: test_prefs
output_dir: runs/olmo-2-1b/preference

max_length: 1536
num_train_epochs: 1
learning_rate: 1.0e-5
per_device_train_batch_size: 16
gradient_accumulation_steps: 8
activation_checkpointing: true
