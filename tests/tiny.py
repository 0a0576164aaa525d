"""Tiny models with random weights, and tokenizers built in memory. No test downloads anything."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mchf_llm.policy.policy import Policy

STOP = "</s>"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
LLAMA_LIKE = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": False}
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "olmo2": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE,
    "gemma3_text": LLAMA_LIKE | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": LLAMA_LIKE | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "mistral": LLAMA_LIKE | {"sliding_window": 4},
    "gpt2": SIZES,
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    "bloom": SIZES,
    "diffllama": LLAMA_LIKE,
}


def build_tokenizer(words, *, letters=False, bos=False, chat_template=None):
    """Id 0 is the stop token, and also the pad token, as in many real models."""
    vocabulary = {word: index for index, word in enumerate([STOP, *words, *(["<s>"] if bos else [])])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=words[0]))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated") if letters else pre_tokenizers.Whitespace()
    if letters:
        core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    special = {"eos_token": STOP, "pad_token": STOP} | ({"bos_token": "<s>"} if bos else {})
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def build_letter_tokenizer(letters="abcdefg", **options):
    return build_tokenizer(list(letters), letters=True, **options)


def build_language_model(architecture="llama", vocabulary=8, seed=0, **overrides):
    torch.manual_seed(seed)
    ids = {"vocab_size": vocabulary, "eos_token_id": 0, "pad_token_id": None, "bos_token_id": None}
    config = AutoConfig.for_model(architecture, **(ARCHITECTURES[architecture] | ids | overrides))
    return AutoModelForCausalLM.from_config(config).eval()


def add_random_adapter(model):
    """An adapter that already changes the distribution, so that both of its factors have gradients."""
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, config).eval()


def compute_reference_log_probs(model, prompt, completion, temperature=1.0):
    """The model's own forward pass on one unpadded sequence: the expected value of every fast path."""
    logits = model(input_ids=torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(completion)), completion]


def build_policy(model, max_completion_length=12, temperature=1.0, tokenizer=None, **options):
    tokenizer = tokenizer or build_letter_tokenizer()
    return Policy(model, tokenizer, temperature=temperature, max_completion_length=max_completion_length, **options)


def pop_gradient(model):
    """Return the gradient of all trainable weights as one vector, and reset it."""
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return gradient
