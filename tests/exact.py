"""A language model whose 40 completions can be enumerated, and the exact chain on them, computed without mchf_llm."""

import itertools
import json
from functools import cache
from unittest.mock import patch

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from mchf_llm.cli.main import main
from mchf_llm.policy.policy import Policy
from tests import judges
from tests.tiny import build_language_model, build_letter_tokenizer

LETTERS = "abc"
LENGTH = 3
PROMPTS = ["abba", "cab"]
TEXTS = ["".join(letters) for length in range(LENGTH + 1) for letters in itertools.product(LETTERS, repeat=length)]

_reference_samples = {}


def save_model(directory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.05}
    build_language_model("llama", vocabulary=len(LETTERS) + 1, seed=3, **sizes).save_pretrained(directory)
    build_letter_tokenizer(LETTERS).save_pretrained(directory)
    return directory


def save_adapter(model_directory, directory, seed=0):
    """Save a random adapter that changes the model's distribution."""
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_directory), config).save_pretrained(directory)
    return directory


def save_prompts(path, copies):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS * copies))
    return path


def format_judge_name(function):
    return f"{judges.__file__}:{function.__name__}"


def _reuse_reference_samples(model_directory, options):
    """Return a patch under which runs share the reference model's samples, which are a function of the seeds."""
    distribution = (
        model_directory,
        *map(options.get, ("temperature", "max_completion_length", "bf16", "load_in_4bit")),
    )
    generate = Policy.generate

    def generate_or_reuse(policy, prompts, count, seeds):
        if not policy.is_reference:
            return generate(policy, prompts, count, seeds)
        key = (distribution, tuple(prompts), count, tuple(seeds))
        if key not in _reference_samples:
            _reference_samples[key] = generate(policy, prompts, count, seeds)
        return _reference_samples[key]

    return patch.object(Policy, "generate", generate_or_reuse)


def train_on_copies(model_directory, directory, judge, copies, method="mchf", **options):
    """Run `mchf train` on `copies` copies of each prompt, with output in `directory/run`, and return its metrics."""
    options = {
        "model_name_or_path": model_directory,
        "preference_model": format_judge_name(judge),
        "dataset_name": save_prompts(directory / "prompts.jsonl", copies),
        "output_dir": directory / "run",
        "max_completion_length": 3,
        "learning_rate": 2e-3,
        "per_device_train_batch_size": copies // 8,
        "num_train_epochs": 4,
        **options,
    }
    with _reuse_reference_samples(model_directory, options):
        assert main(["train", "--method", method, *(f"--{name}={value}" for name, value in options.items())]) == 0
    return [json.loads(line) for line in (directory / "run/metrics.jsonl").read_text().splitlines()]


@torch.no_grad()
def compute_distribution(model, prompt, temperature=1.0):
    """Return the probability of each of TEXTS. A text of LENGTH letters is truncated, and has no stop token."""
    ids = torch.tensor(
        [[LETTERS.index(letter) + 1 for letter in prompt + text] + [0] * (LENGTH - len(text)) for text in TEXTS]
    )
    log_probs = (model(input_ids=ids).logits[:, len(prompt) - 1 : -1].double() / temperature).log_softmax(-1)
    token_log_probs = log_probs.gather(2, ids[:, len(prompt) :, None])[..., 0]
    totals = [row[: len(text) + 1].sum() for row, text in zip(token_log_probs, TEXTS, strict=True)]
    probabilities = torch.stack(totals).exp()
    assert abs(probabilities.sum() - 1) < 1e-5
    return probabilities


@cache
def _compute_reference_distribution(model_directory, prompt, temperature):
    return compute_distribution(AutoModelForCausalLM.from_pretrained(model_directory), prompt, temperature)


def compute_exact_chain(model_directory, judge, prompt, beta, steps=3, temperature=1.0):
    """Return the reference distribution, followed by the distribution after each step."""
    reference = _compute_reference_distribution(model_directory, prompt, temperature)
    kernel = (torch.tensor(judge(prompt, TEXTS)) / beta).exp() * reference
    kernel /= kernel.sum(1, keepdim=True)
    distributions = [reference.clone()]
    for _ in range(steps):
        distributions.append(distributions[-1] @ kernel)
    return distributions


@cache
def compute_exact_targets(model_directory, judge, prompt, beta=0.5, temperature=1.0):
    """Return the distribution that each method should reach in three steps, by direct iteration."""
    chain = compute_exact_chain(model_directory, judge, prompt, beta, steps=2000, temperature=temperature)
    reference, utility = chain[0], torch.tensor(judge(prompt, TEXTS)) / beta

    def run_mirror_descent(decay, step_size, steps):
        log_ratio = torch.zeros_like(reference)
        for _ in range(steps):
            log_ratio = decay * log_ratio + step_size * (reference.log() + log_ratio).softmax(0) @ utility
        return (reference.log() + log_ratio).softmax(0)

    return {
        "ref": reference,
        "mchf": chain[-1],
        "mchf, 6 steps": chain[6],
        "nlhf": run_mirror_descent(0.98, 0.02, 4000),
        "nlhf, steps of 0.3": run_mirror_descent(0.7, 0.3, 3),
        "rlhf": run_mirror_descent(0, 1, 1),
        "sppo": run_mirror_descent(1, 1, 3),
    }


def _load_step_model(model_directory, run_directory, step):
    base = AutoModelForCausalLM.from_pretrained(model_directory)
    return PeftModel.from_pretrained(base, run_directory / f"step-{step}")


def compute_step_distribution(model_directory, run_directory, step, prompt, temperature=1.0):
    """Return the distribution of a step's adapter, loaded with unmodified PEFT."""
    return compute_distribution(_load_step_model(model_directory, run_directory, step), prompt, temperature)


def compute_total_variation(first, second):
    return float((first - second).abs().sum() / 2)


def measure_step_distance(model_directory, run_directory, step, expected, temperature=1.0):
    """Return the largest total variation between a step's adapter and `expected[prompt]`, over PROMPTS."""
    model = _load_step_model(model_directory, run_directory, step)
    return max(
        compute_total_variation(compute_distribution(model, prompt, temperature), expected[prompt])
        for prompt in PROMPTS
    )


def measure_chain_distances(model_directory, run_directory, judge, beta=0.5, steps=3, temperature=1.0):
    """Return each step's `measure_step_distance` from the exact chain."""
    chains = {
        prompt: compute_exact_chain(model_directory, judge, prompt, beta, steps, temperature) for prompt in PROMPTS
    }
    return [
        measure_step_distance(
            model_directory, run_directory, step, {prompt: chains[prompt][step] for prompt in PROMPTS}, temperature
        )
        for step in range(1, steps + 1)
    ]


def measure_step_kl(model_directory, run_directory, step):
    """Return the exact KL of a step's adapter from the reference model, averaged over PROMPTS."""
    model, total = _load_step_model(model_directory, run_directory, step), 0.0
    for prompt in PROMPTS:
        distribution = compute_distribution(model, prompt)
        total += float(
            distribution @ (distribution / _compute_reference_distribution(model_directory, prompt, 1.0)).log()
        )
    return total / len(PROMPTS)
