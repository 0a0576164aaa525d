# Sized for 2 CPU cores. A completion is one word, an optional period and the stop token.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
temperature: 0.7
max_completion_length: 3

num_markov_steps: 4
beta: 0.1
num_eval_generations: 8
