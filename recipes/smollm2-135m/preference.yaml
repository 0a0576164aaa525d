# The judge for this directory's recipes, trained on the quickstart's pairs, on a CPU. Run from the repository root.
# Has been run: see docs/results.md.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: mchf_llm/quickstart/pairs.jsonl
output_dir: runs/smollm2-135m/preference

learning_rate: 2.0e-4
num_train_epochs: 2
per_device_train_batch_size: 20
