"""How much bfloat16 moves `log(ref / q)` on a real model, where q is the model with an adapter."""

import argparse

import torch
from peft import PeftModel

from mchf_llm import MachineConfig
from mchf_llm.data.reading import read_prompts
from mchf_llm.modeling.sequences import TokenIds
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import encode_and_filter_prompts
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.quickstart import DIRECTORY


def compute_log_ratios(policy: Policy, prompts: list[TokenIds], completions: list[list[TokenIds]]) -> torch.Tensor:
    with policy.as_reference():
        reference_log_probs = policy.score_completions(prompts, completions)
    return reference_log_probs - policy.score_completions(prompts, completions)


@torch.no_grad()
def compute_standard_log_ratios(
    model: PeftModel, prompts: list[TokenIds], completions: list[list[TokenIds]], temperature: float
) -> torch.Tensor:
    """Use the model's own forward pass, with the softmax in float32."""

    def score_completion(prompt: TokenIds, completion: TokenIds) -> float:
        ids = torch.tensor(prompt + completion, device=model.device)
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1].float() / temperature
        return float(logits.log_softmax(-1).gather(1, ids[len(prompt) :, None]).sum())

    def score_all() -> torch.Tensor:
        return torch.tensor(
            [[score_completion(p, c) for c in group] for p, group in zip(prompts, completions, strict=True)]
        )

    with model.disable_adapter():
        reference_log_probs = score_all()
    return reference_log_probs - score_all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="A run, such as the quickstart's.")
    parser.add_argument("--prompt_file", default=DIRECTORY / "prompts_test.jsonl")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--max_completion_length", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    args = parser.parse_args()

    def load_policy(dtype: torch.dtype) -> Policy:
        reference, options = ReferenceModel(args.adapter, dtype), {"max_completion_length": args.max_completion_length}
        return Policy(
            reference.model.to(MachineConfig().device), reference.tokenizer, temperature=args.temperature, **options
        )

    exact, half = load_policy(torch.float32), load_policy(torch.bfloat16)
    prompts = [
        p.ids for p in encode_and_filter_prompts(exact, read_prompts(args.prompt_file)[: args.prompts], None, "given")
    ]
    completions = [[sample.ids for sample in group] for group in exact.generate(prompts, 8, range(len(prompts)))]
    expected = compute_log_ratios(exact, prompts, completions)
    lengths = [len(ids) for group in completions for ids in group]
    print(f"{len(lengths)} completions of {sum(lengths) / len(lengths):.0f} tokens on average")
    # A shift that a prompt's completions have in common changes no weight.
    print(f"log(ref / q) varies within a prompt by {expected.var(1).mean().sqrt():.3f}")
    log_ratios = {
        "transformers": compute_standard_log_ratios(half.model, prompts, completions, args.temperature),
        "mchf-llm": compute_log_ratios(half, prompts, completions),
    }
    for name, ratios in log_ratios.items():
        print(f"{name}: bfloat16 adds noise of {(ratios - expected).var(1).mean().sqrt():.3f}")


if __name__ == "__main__":
    main()
