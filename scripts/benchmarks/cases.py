"""What is measured, and the models and prompts that both sides get."""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, Literal

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}


@dataclass(frozen=True)
class Case:
    """A workload, and the functions that time it: mchf-llm's first, and then the baselines.

    With `prompt_tokens`, prompts are random words. Completions then have `new_tokens` tokens each, or with
    `stop_probability` a geometric length. Without it, prompts are real and the model decides where a completion ends.
    """

    sides: tuple[str, ...]
    model: str = SMALL
    prompts: int = 4
    prompt_tokens: int | None = None
    generations: int = 8
    new_tokens: int = 48
    repeats: int = 3
    shape: str | None = None
    data: str | None = None
    peer_checkpointing: bool = False
    peer_prompts_per_batch: int = 1
    onednn: bool = True
    compile: bool = False
    proposal: Literal["mixture", "policy"] = "mixture"
    stop_probability: float | None = None
    output_directory: str = "."

    @property
    def has_equal_lengths(self) -> bool:
        return bool(self.prompt_tokens) and not self.stop_probability


STEP, ALONE = ("training.time_mchf", "training.time_grpo"), ("training.time_mchf",)
EPOCH = ("preference.time_mchf", "preference.time_reward_trainer")
ONE_PAIR = ("preference.time_mchf_on_one_pair", "preference.time_reward_trainer_on_one_pair")
SAMPLERS = ("sampling.time_mchf", "sampling.time_generate", "sampling.time_generate_batch")
CPU_CASES = {
    "short": Case(STEP, prompts=8, prompt_tokens=39),
    "long": Case(STEP, prompt_tokens=247),
    "long-answers": Case(STEP, prompt_tokens=39, generations=4, new_tokens=256),
    "mixed": Case(STEP, MEDIUM),
    "sampling": Case(SAMPLERS, prompts=8, new_tokens=128),
    "preference": Case(EPOCH, ENCODER, repeats=1),
    "one-pair": Case(ONE_PAIR, ENCODER, repeats=1),
    "judging": Case(("preference.time_judge", "preference.time_cross_encoder"), ENCODER, generations=16),
    "few-prompts": Case(ALONE, prompts=16, prompt_tokens=39, generations=4, new_tokens=24, repeats=1),
    "many-prompts": Case(ALONE, prompts=160, prompt_tokens=39, generations=4, new_tokens=24, repeats=1),
    "large-pool": Case(ALONE, prompts=1, prompt_tokens=39, generations=64, new_tokens=128, repeats=1),
    "very-long": Case(ALONE, prompts=1, prompt_tokens=2000, repeats=1),
}
GPU_STEP = Case(STEP, prompts=32, prompt_tokens=256, new_tokens=256, repeats=1, compile=True)
GPU_CASES = {
    f"{shape}-{lengths}": replace(GPU_STEP, shape=shape, stop_probability=probability, peer_prompts_per_batch=batch)
    # The baseline's micro-batch is the largest power of two that fits in 80 GB.
    for shape, batch in (("1b", 4), ("8b", 1))
    for lengths, probability in (("equal", None), ("mixed", 1 / 128))
}
CASES = CPU_CASES | GPU_CASES


def load_inputs(case: Case) -> tuple[Any, Any, list[Any]]:
    """Return the model, the tokenizer and the prompts."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    from mchf_llm import MachineConfig

    machine, generator = MachineConfig(), random.Random(0)
    torch.manual_seed(0)
    if case.shape is None:
        model = AutoModelForCausalLM.from_pretrained(case.model, dtype=machine.dtype).to(machine.device)
        tokenizer = AutoTokenizer.from_pretrained(case.model)
        if case.prompt_tokens is None:
            return (
                model,
                tokenizer,
                [[{"role": "user", "content": text}] for text in _read_real_prompts(case, generator)],
            )
        tokenizer.chat_template = None
        words = sorted(
            word.replace("Ġ", " ") for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isalpha()
        )
        words = [word for word in words[::20] if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
    else:
        shape = case.shape
        config = (
            AutoConfig.for_model("llama", **SHAPES[shape], eos_token_id=0)
            if shape in SHAPES
            else AutoConfig.from_pretrained(shape)
        )
        with machine.device:
            model = AutoModelForCausalLM.from_config(config, dtype=machine.dtype)
        if case.stop_probability:
            _set_stop_probability(model, case.stop_probability)
        core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0")
        words = [f" w{index}" for index in range(1, config.vocab_size)]
    lengths = [case.prompt_tokens or generator.randint(20, 250) for _ in range(case.prompts)]
    return model, tokenizer, ["".join(generator.choices(words, k=length)) for length in lengths]


def build_peer_options(case: Case) -> dict[str, Any]:
    """Return mchf-llm's device and precision, with logging and saving off."""
    from mchf_llm import MachineConfig

    machine = MachineConfig()
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return {
        "activation_checkpointing": case.peer_checkpointing,
        "use_cpu": machine.use_cpu,
        "bf16": machine.bf16,
        **quiet,
    }


def _set_stop_probability(model: Any, probability: float) -> None:
    """Give token 0 a constant logit. The other logits of a random model are normal, so their sum is known."""
    import torch

    head = model.get_output_embeddings()
    vocabulary_size, hidden_size = head.weight.shape
    log_total = math.log(vocabulary_size) + hidden_size * model.config.initializer_range**2 / 2
    head.bias = torch.nn.Parameter(head.weight.new_zeros(vocabulary_size))
    head.weight.data[0], head.bias.data[0] = 0, log_total + math.log(probability / (1 - probability))


def _read_real_prompts(case: Case, generator: random.Random) -> list[str]:
    from mchf_llm.data.reading import read_prompts
    from mchf_llm.data.records import as_text
    from mchf_llm.quickstart import DIRECTORY

    return list(
        map(as_text, generator.sample(read_prompts(case.data or DIRECTORY / "prompts_train.jsonl"), case.prompts))
    )
