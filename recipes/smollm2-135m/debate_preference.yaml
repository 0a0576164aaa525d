# A judge for debate arguments. Pass the pairs with --dataset_name.
# Has been run: see docs/results.md.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
output_dir: runs/debate-preference
