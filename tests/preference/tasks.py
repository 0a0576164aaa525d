"""Rock, paper, scissors as text, and tiny backbones to learn it with."""

import itertools
import random

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel

from tests.tiny import build_language_model, build_tokenizer

MOVES = ["rock", "paper", "scissors"]
FILLER = ["i", "we", "play", "throw", "choose", "now", "then", "please", "your", "turn", "round", "go"]
WORDS = [*FILLER, *MOVES]


def build_game_pairs(seeds):
    """Return, for each seed, a distinct prompt with the three pairs among its three completions."""
    rows = []
    for seed in seeds:
        generator = random.Random(seed)
        prompt = " ".join(FILLER[seed // len(FILLER) ** position % len(FILLER)] for position in range(4))
        completions = [generator.choices(FILLER, k=generator.randint(1, 4)) for _ in MOVES]
        for completion, move in zip(completions, MOVES, strict=True):
            completion.insert(generator.randint(0, len(completion)), move)
        for pair in itertools.combinations(range(3), 2):
            a, b = generator.sample(pair, 2)
            texts = {"response_a": " ".join(completions[a]), "response_b": " ".join(completions[b])}
            rows.append({"prompt": prompt, **texts, "p_a": float((a - b) % 3 == 1)})
    return rows


def save_backbone(directory, architecture):
    tokenizer = build_tokenizer(WORDS)
    if architecture == "bert":
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        model = AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=len(tokenizer), **sizes))
        template = processors.TemplateProcessing("$A </s>", "$A </s> $B:1 </s>:1", special_tokens=[("</s>", 0)])
        tokenizer.backend_tokenizer.post_processor = template
    else:
        model = build_language_model(architecture, vocabulary=len(tokenizer), initializer_range=0.05)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
