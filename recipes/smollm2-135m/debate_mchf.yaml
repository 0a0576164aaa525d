# MCHF on debate prompts, with the judge from debate_preference.yaml. Sized for a CPU.
# Has been run: with `--proposal policy --loss regression` only; see docs/results.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
preference_model: runs/debate-preference
dataset_name: recipes/data/debates_train.jsonl
eval_dataset_name: recipes/data/debates_test.jsonl
output_dir: runs/debate-mchf

temperature: 0.7
max_completion_length: 64
prompts_per_step: 44
