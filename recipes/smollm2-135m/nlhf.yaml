# NLHF on a CPU, with the judge from preference.yaml. Run from the repository root.
# Has been run: with `--proposal policy --loss regression` only; see docs/results.md.
method: nlhf
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
preference_model: runs/smollm2-135m/preference
dataset_name: mchf_llm/quickstart/prompts_train.jsonl
eval_dataset_name: mchf_llm/quickstart/prompts_test.jsonl
eval_preference_model: mchf_llm/quickstart/raters.py:MAJORITY
output_dir: runs/smollm2-135m/nlhf

temperature: 0.7
max_completion_length: 40
num_markov_steps: 2
prompts_per_step: 40
per_device_train_batch_size: 2
num_generations: 4
num_eval_generations: 2
beta: 0.25
