# MCHF and RLOO at equal KL, against the quickstart's three raters, whose majority vote has cycles. Run from the
# repository root. Add methods with, for example, `--methods mchf nlhf rlhf sppo dpo rloo`.
# Has been run: see docs/results.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
preference_model: mchf_llm/quickstart/raters.py:MAJORITY
dataset_name: mchf_llm/quickstart/prompts_train.jsonl
eval_dataset_name: mchf_llm/quickstart/prompts_test.jsonl
output_dir: runs/comparison

methods: [mchf, rloo]
best_of: [1]
seeds: [1, 2]
target_win_rate: 0.62

# The task and its budget. All other options have their defaults.
temperature: 0.7
max_completion_length: 24
prompts_per_step: 64
target_kl: 2.0
