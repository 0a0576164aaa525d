"""A tiny judge of every type, in that type's published format.

Each factory returns the judge's source and an independent implementation of the log-odds that `y` beats `x`, which
runs one unpadded forward pass at a time, as the format's authors describe.
"""

import json
import math
import string
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import processors
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from mchf_llm import PreferenceConfig, PreferenceTrainer
from mchf_llm.data.records import append_completion, as_messages, as_text
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE
from tests.preference.server import POSITION_BIAS, start_judge_server
from tests.preference.tasks import build_game_pairs, save_backbone
from tests.tiny import LLAMA_LIKE, add_random_adapter, build_language_model, build_letter_tokenizer

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
RLHFLOW_CONTEXT = (
    "\n{% for m in messages %}{% if loop.index0 is even %}\n\n<turn> user\n {{ m.content }}"
    "{% else %}\n\n<turn> assistant\n {{ m.content }}{% endif %}{% endfor %}\n\n\n"
)
ENCODER_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def save_tokenizer(directory, chat_template=CHAT_TEMPLATE, pairs=False, markers=()):
    tokenizer = build_letter_tokenizer("~" + string.ascii_letters + " \n:[]<>", bos=True, chat_template=chat_template)
    tokenizer.add_tokens(list(markers))
    if pairs:
        special = [("<s>", tokenizer.bos_token_id), ("</s>", 0)]
        template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", special_tokens=special)
        tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(directory)
    return tokenizer


def build_model(auto_class, architecture, tokenizer, **options):
    torch.manual_seed(0)
    sizes = (LLAMA_LIKE if architecture == "llama" else ENCODER_SIZES) | {"initializer_range": 0.2}
    return auto_class.from_config(
        AutoConfig.for_model(architecture, vocab_size=len(tokenizer), **sizes, **options)
    ).eval()


def encode_chat(tokenizer, messages, add_special_tokens=False, **options):
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return tokenizer(text, add_special_tokens=add_special_tokens, return_tensors="pt")["input_ids"]


def subtract_rewards(reward):
    return lambda prompt, x, y: reward(prompt, y) - reward(prompt, x)


def combine_orders(judge_one_order):
    return lambda prompt, x, y: (judge_one_order(prompt, y, x) - judge_one_order(prompt, x, y)) / 2


def build_chat_reward_model(directory, stack, pad_token_id=None, as_adapter=False):
    tokenizer = save_tokenizer(directory)
    model = build_model(AutoModelForSequenceClassification, "llama", tokenizer, num_labels=1, pad_token_id=pad_token_id)
    if as_adapter:
        base = build_language_model(vocabulary=len(tokenizer))
        base.save_pretrained(directory / "base")
        model = AutoModelForSequenceClassification.from_pretrained(directory / "base", num_labels=1, pad_token_id=0)
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(directory)
    return directory, subtract_rewards(
        lambda p, text: model(input_ids=encode_chat(tokenizer, append_completion(p, text))).logits[0, 0]
    )


def build_encoder_reward_model(directory, stack, labels=("score",)):
    tokenizer = save_tokenizer(directory, None, pairs=True)
    model = build_model(AutoModelForSequenceClassification, "bert", tokenizer, id2label=dict(enumerate(labels)))
    model.save_pretrained(directory)

    def compute_reward(prompt, text):
        [logits] = model(**tokenizer([as_text(prompt)], [text], return_tensors="pt")).logits
        return logits[0] if len(labels) == 1 else logits.softmax(0)[0].logit()

    return {"judge": directory, "label": labels[0]}, subtract_rewards(compute_reward)


def update_config(directory, **fields):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | fields))


def build_openrlhf_reward_model(directory, stack, prefix="score", chat_template=CHAT_TEMPLATE + "{{ '\\n' }}"):
    tokenizer = save_tokenizer(directory, chat_template)
    model, head = build_language_model(vocabulary=len(tokenizer)), nn.Linear(32, 1, bias=False)
    model.config.save_pretrained(directory)
    weights = model.model.state_dict(prefix="model.") | head.state_dict(prefix=f"{prefix}.")
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    update_config(directory, architectures=["RewardModel"], value_head_prefix=prefix, mean=3.0, std=2.0)

    def compute_reward(prompt, completion):
        messages = append_completion(prompt, completion)
        text = tokenizer.apply_chat_template(messages, tokenize=False) if chat_template else prompt + completion
        text = text.rstrip("\n")
        text += "" if text.endswith(tokenizer.eos_token) else " " + tokenizer.eos_token
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return head(model.model(ids).last_hidden_state)[0, -1, 0]

    return directory, subtract_rewards(compute_reward)


def build_llama_factory_reward_model(directory, stack, as_adapter=False):
    tokenizer = save_tokenizer(directory, CHAT_TEMPLATE + "{{ '\\n' }}")
    model, head = build_language_model(vocabulary=len(tokenizer)), nn.Linear(32, 1)
    if as_adapter:
        model.save_pretrained(directory / "base")
        model = add_random_adapter(AutoModelForCausalLM.from_pretrained(directory / "base"))
    model.save_pretrained(directory)
    save_file(head.state_dict(prefix="v_head.summary."), directory / "value_head.safetensors")

    def compute_reward(prompt, completion):
        ids = encode_chat(tokenizer, append_completion(prompt, completion))
        return head(model(input_ids=ids, output_hidden_states=True).hidden_states[-1])[0, -1, 0]

    return directory, subtract_rewards(compute_reward)


def build_gpm(directory, stack, normalize=True):
    tokenizer = save_tokenizer(directory)
    model = build_language_model(vocabulary=len(tokenizer))
    model.value_head, model.prompt_head = nn.Linear(32, 6, bias=False), nn.Linear(32, 3, bias=False)
    model.save_pretrained(directory, max_shard_size="40KB")
    update_config(directory, architectures=["CustomRewardModel"])

    def compute_last_hidden_state(messages):
        return model.model(encode_chat(tokenizer, messages, add_special_tokens=True)).last_hidden_state[0, -1]

    def compute_log_odds(prompt, x, y):
        logits = model.prompt_head(compute_last_hidden_state(as_messages(prompt)))
        weights = logits.softmax(0) if normalize else 3 * (logits / math.sqrt(32)).softmax(0)
        rotation = torch.block_diag(*(weight * torch.tensor([[0, -1], [1, 0]]) for weight in weights))
        chosen, rejected = (
            model.value_head(compute_last_hidden_state(append_completion(prompt, text))) for text in (y, x)
        )
        return chosen @ rotation.T @ rejected / (chosen.norm() * rejected.norm() if normalize else 1) / 0.1

    return directory if normalize else {"judge": directory, "normalize": False}, compute_log_odds


def build_pairrm(directory, stack):
    markers = ["<|source|>", "<|candidate1|>", "<|candidate2|>"]
    tokenizer = save_tokenizer(directory, None, pairs=True, markers=markers)
    ids = tokenizer.convert_tokens_to_ids(markers)
    fields = dict(zip(["source_prefix_id", "cand1_prefix_id", "cand2_prefix_id"], ids, strict=True))
    relative = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
    encoder = build_model(AutoModel, "deberta-v2", tokenizer, n_tasks=2, drop_out=0.05, **fields, **relative)
    head = nn.Sequential(nn.Dropout(), nn.Linear(64, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 2)).eval()
    nn.init.normal_(head[4].weight, std=5)
    encoder.save_pretrained(directory)
    weights = {f"pretrained_model.{name}": value for name, value in load_file(directory / "model.safetensors").items()}
    save_file(weights | head.state_dict(prefix="head_layer."), directory / "model.safetensors", {"format": "pt"})

    def judge_one_order(prompt, *texts):
        parts = zip(markers, [as_text(prompt), *texts], strict=True)
        row = [token for marker, text in parts for token in tokenizer.encode(marker + text)]
        source, left, right = encoder(torch.tensor([row])).last_hidden_state[0, [row.index(mark) for mark in ids]]
        return (head(torch.cat([source, left])) - head(torch.cat([source, right]))).mean()

    return directory, combine_orders(judge_one_order)


def build_language_model_judge(directory, stack, template=DEFAULT_TEMPLATE, is_rlhflow=False):
    directory = directory / "pair-preference-model" if is_rlhflow else directory
    tokenizer = save_tokenizer(directory)
    model = build_language_model(vocabulary=len(tokenizer))
    model.save_pretrained(directory)

    def judge_one_order(prompt, first, second):
        question = template.format(prompt=as_text(prompt), response_a=first, response_b=second)
        if is_rlhflow:
            context = tokenizer.apply_chat_template(as_messages(prompt), chat_template=RLHFLOW_CONTEXT, tokenize=False)
            question = f"[CONTEXT] {context} [RESPONSE A] {first} [RESPONSE B] {second} \n"
        ids = encode_chat(tokenizer, as_messages(question), add_generation_prompt=True)[:, int(is_rlhflow) :]
        a, b = model(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])]
        return a - b

    source = f"llm:{directory}" if template == DEFAULT_TEMPLATE else {"judge": f"llm:{directory}", "template": template}
    return directory if is_rlhflow else source, combine_orders(judge_one_order)


def compute_length_log_odds(prompt, x, y):
    return (len(y) - len(x)) / 10


def build_remote_judge(directory, stack, logprobs="supported"):
    def compute_vote(prompt, first, second):
        return math.copysign(math.log(5), compute_length_log_odds(prompt, second, first) + POSITION_BIAS)

    return stack.enter_context(
        start_judge_server(logprobs)
    ).url, compute_length_log_odds if logprobs == "supported" else combine_orders(compute_vote)


def build_function_judge(directory, stack):
    (directory / "judge.py").write_text(
        "def longer(_, texts): return [[(len(y) - len(x)) / 10 for y in texts] for x in texts]"
    )
    return f"{directory}/judge.py:longer", compute_length_log_odds


def build_panel(directory, stack, combine):
    members = [build(directory, stack) for build in (build_function_judge, build_remote_judge, build_chat_reward_model)]
    weights = torch.tensor([0.5, 0.75, 1.75])
    entries = [
        {"judge": str(source), "weight": 2 * w} for (source, _), w in zip(members, weights.tolist(), strict=True)
    ]
    (directory / "panel.yaml").write_text(json.dumps({"panel": entries, "combine": combine}))

    def compute_log_odds(*question):
        member_log_odds = torch.tensor([float(compute_expected(*question)) for _, compute_expected in members])
        votes = (weights[member_log_odds > 0].sum() + 0.5) / (weights[member_log_odds < 0].sum() + 0.5)
        return member_log_odds @ weights / 3 if combine == "mean" else votes.log()

    return directory / "panel.yaml", compute_log_odds


def train_learned_judge(directory, stack, architecture="bert", **options):
    """Train on rock, paper, scissors. There is no independent implementation, only the rules of the game."""
    args = PreferenceConfig(str(directory / "out"), learning_rate=2e-3, num_train_epochs=4, **options)
    PreferenceTrainer(save_backbone(directory / "backbone", architecture), args, build_game_pairs(range(200))).train()
    return directory / "out", None


JUDGE_FACTORIES = {
    "vector model": train_learned_judge,
    "cross-encoder": partial(train_learned_judge, cross_encoder=True),
    "cross-encoder on a decoder": partial(train_learned_judge, architecture="llama", cross_encoder=True),
    "reward model without a pad token": build_chat_reward_model,
    "reward model that pads with its stop token": partial(build_chat_reward_model, pad_token_id=0),
    "reward adapter": partial(build_chat_reward_model, as_adapter=True),
    "reward encoder": build_encoder_reward_model,
    "classifier": partial(build_encoder_reward_model, labels=("good", "fair", "bad")),
    "openrlhf": build_openrlhf_reward_model,
    "llama-factory adapter": partial(build_llama_factory_reward_model, as_adapter=True),
    "gpm": build_gpm,
    "pairrm": build_pairrm,
    "rlhflow": partial(build_language_model_judge, is_rlhflow=True),
    "language model": build_language_model_judge,
    "custom template": partial(build_language_model_judge, template="{prompt} A: {response_a} B: {response_b}"),
    "server": build_remote_judge,
    "server without probabilities": partial(build_remote_judge, logprobs="ignored"),
    "server that rejects probabilities": partial(build_remote_judge, logprobs="rejected"),
    "function": build_function_judge,
    "panel by mean": partial(build_panel, combine="mean"),
    "panel by majority": partial(build_panel, combine="majority"),
}
