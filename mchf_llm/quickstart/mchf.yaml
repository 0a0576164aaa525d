# Sized for 2 CPU cores. The bundled pairs were sampled from this model, at this temperature and length.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
temperature: 0.7
max_completion_length: 40

num_markov_steps: 2
prompts_per_step: 40
per_device_train_batch_size: 2
num_generations: 4
num_eval_generations: 2
beta: 0.25
