"""A training step: sample K completions per prompt, score them under the reference model, and update a LoRA."""

from tempfile import mkdtemp
from typing import Any

import torch
from peft import LoraConfig
from transformers import TrainerCallback

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.training.loop import run_markov_steps

from benchmarks.cases import Case, build_peer_options, load_inputs
from benchmarks.timing import StageTimer, TimingSample, measure_seconds

LORA_RANK = 16


def _compute_rewards(completions: list[Any]) -> torch.Tensor:
    return torch.tensor([len(str(completion)) % 7 / 7 for completion in completions])


def time_mchf(case: Case) -> list[TimingSample]:
    """The first Markov step needs no pass under the reference model, so it is excluded."""
    model, tokenizer, prompts = load_inputs(case)
    head_size = model.get_output_embeddings().weight.numel()
    body_size = sum(weight.numel() for weight in model.base_model.parameters()) - head_size
    args = MCHFConfig(
        mkdtemp(dir=case.output_directory),
        num_markov_steps=case.repeats + 1,
        num_generations=case.generations,
        max_completion_length=case.new_tokens,
        per_device_train_batch_size=case.prompts if len(case.sides) > 1 else MCHFConfig.per_device_train_batch_size,
        lora_r=LORA_RANK,
        num_eval_prompts=0,
        # The baseline trains on every prompt.
        fit_validation_fraction=0,
        proposal=case.proposal,
        disable_tqdm=True,
    )

    def judge_completions(prompt: Any, completions: list[str]) -> torch.Tensor:
        return _compute_rewards(completions) - _compute_rewards(completions)[:, None]

    trainer = MCHFTrainer(model, judge_completions, args, prompts, processing_class=tokenizer)
    extras = {"compile": measure_seconds(trainer.policy.compile_layers)[0]} if case.compile else {}
    if case.has_equal_lengths:
        vars(trainer.policy.backend)["stop_ids"] = frozenset()
        # A token goes forward to be sampled, forward under the reference model, and forward and backward in training.
        # The mixture proposal's pass over the reference samples is not counted as useful.
        new_tokens = case.generations * case.new_tokens
        tokens = (case.prompt_tokens or 0) + new_tokens
        extras["operations"] = 4 * 2 * case.prompts * (body_size * tokens + head_size * new_tokens)
    timer = StageTimer()
    timer.time_method(
        trainer.policy, "generate", "sample", count_tokens=lambda groups: sum(len(c.ids) for g in groups for c in g)
    )
    timer.time_method(trainer.policy, "score_completions", "score")
    for _ in run_markov_steps(trainer.step_runner, trainer.policy, args, lambda step: {}, []):
        timer.finish_sample()
    return [sample | extras for sample in timer.samples[1:]]


def time_grpo(case: Case, **backend_options: Any) -> list[TimingSample]:
    """GRPO samples all prompts in one batch and updates once, so it needs no pass under the old policy."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer, prompts = load_inputs(case)
    timer, warmup_steps = StageTimer(), int(model.device.type != "cpu")
    args = GRPOConfig(
        mkdtemp(dir=case.output_directory),
        max_steps=warmup_steps + case.repeats,
        num_generations=case.generations,
        max_completion_length=case.new_tokens,
        generation_kwargs={"min_new_tokens": case.new_tokens} if case.has_equal_lengths else None,
        per_device_train_batch_size=case.generations * case.peer_prompts_per_batch,
        gradient_accumulation_steps=case.prompts // case.peer_prompts_per_batch,
        beta=0.05,
        learning_rate=MCHFConfig.learning_rate,
        **build_peer_options(case),
        **backend_options,
    )

    class TimerCallback(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            timer.start_sample()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timer.finish_sample()

    def score_completions(completions: list[Any], **_: Any) -> list[float]:
        return _compute_rewards(completions).tolist()

    trainer = GRPOTrainer(
        model,
        score_completions,
        args,
        Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[TimerCallback()],
    )
    timer.time_method(trainer, "_generate_single_turn", "sample", count_tokens=lambda result: sum(map(len, result[0])))
    timer.time_method(trainer, "_get_per_token_logps_and_entropies", "score", lambda: not torch.is_grad_enabled())
    trainer.train()
    return timer.samples[warmup_steps:]
