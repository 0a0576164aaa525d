"""Target weights in edge cases, against the kernel in high-precision arithmetic, and bfloat16 rounding."""

import math
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.special import softmax

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.modeling.lm_head import LMHead
from mchf_llm.modeling.lora import LinearLayers
from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.policy.policy import Policy
from tests.commands import read_metrics
from tests.exact import LETTERS
from tests.judges import strongly_cyclic
from tests.tiny import build_language_model, build_letter_tokenizer


def compute_exact_weights(row):
    count = len(row["completions"])
    with localcontext(prec=50, Emax=10**17, Emin=-(10**17)):
        log_proposal = list(map(Decimal, row["log_proposal"]))
        reference_ratios, policy_ratios = (
            [(Decimal(value) - proposal).exp() for value, proposal in zip(row[name], log_proposal, strict=True)]
            for name in ("log_reference", "log_policy")
        )
        kernel = [
            [Decimal(value).exp() * ratio for value, ratio in zip(utilities[:count], reference_ratios, strict=True)]
            for utilities in row["utility"][:count]
        ]
        weights = [
            sum(ratio * entries[column] / sum(entries) for ratio, entries in zip(policy_ratios, kernel, strict=True))
            for column in range(count)
        ]
        return [float(weight / sum(weights)) for weight in weights]


def compute_uncorrected_weights(row):
    return softmax(np.add(row["target"], row["log_reference"]) - row["log_proposal"]).tolist()


def train_and_read_pools(model, judge=strongly_cyclic, prompts=("cab", "abba"), **options):
    args = MCHFConfig("run", **{"max_completion_length": 3, "num_markov_steps": 2, "disable_tqdm": True, **options})
    MCHFTrainer(model, judge, args, prompts, processing_class=build_letter_tokenizer(LETTERS)).train()
    assert all(math.isfinite(value) for row in read_metrics("run") for value in row.values() if value is not None)
    pools = [pq.read_table(path).to_pylist() for path in sorted(Path("run").glob("step-*/pool.parquet"))]
    for pool in pools:
        for row in pool:
            assert sum(row["weights"]) == pytest.approx(1)
            assert np.isfinite(row["target"]).all()
    return pools


@pytest.mark.parametrize(("scale", "beta"), [(1e6, 0.5), (1, 1e-6), (1e-30, 0.5)])
@pytest.mark.parametrize("loss", ["listwise", "regression"])
def test_weights_are_exact_at_extreme_utilities(enumerable_model, scale, beta, loss):
    first_pool, _ = train_and_read_pools(
        enumerable_model, lambda *texts: scale * strongly_cyclic(*texts), beta=beta, loss=loss
    )
    for row in first_pool:
        assert compute_uncorrected_weights(row) == pytest.approx(compute_exact_weights(row), abs=1e-6)


@pytest.mark.parametrize(("token", "text"), [(0, ""), (2, "bbb")])
def test_identical_or_empty_completions_get_uniform_weights_and_leave_the_policy_unchanged(token, text):
    model = build_language_model(vocabulary=4)
    model.lm_head = torch.nn.Linear(32, 4)
    model.lm_head.bias.data[token] = 100
    for row in train_and_read_pools(model)[-1]:
        assert row["completions"] == [text] * 16
        assert row["weights"] == pytest.approx([1 / 16] * 16)
    assert read_metrics("run")[-1]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.extended
def test_weights_are_exact_for_2000_token_completions():
    model = build_language_model(vocabulary=4, max_position_embeddings=2048, num_hidden_layers=1)
    model.lm_head = torch.nn.Linear(32, 4)
    model.lm_head.bias.data[0] = -100
    options = {"max_completion_length": 2000, "num_generations": 3, "num_eval_generations": 1, "num_markov_steps": 1}
    [[row]] = train_and_read_pools(model, prompts=["cab"], beta=200.0, **options)
    assert max(row["log_reference"]) < -1500
    assert len(set(row["weights"])) == 6
    assert compute_uncorrected_weights(row) == pytest.approx(compute_exact_weights(row), abs=1e-9)


@pytest.mark.parametrize(("beta", "expects_warning"), [(1e-3, True), (50.0, False)])
def test_collapsed_weights_trigger_a_warning_that_names_beta(enumerable_model, caplog, beta, expects_warning):
    def prefer_alphabetically_last(prompt, completions):
        ranks = np.argsort(np.argsort(completions))
        return ranks - ranks[:, None]

    train_and_read_pools(
        enumerable_model, prefer_alphabetically_last, ["cab"] * 8, beta=beta, num_markov_steps=1, temperature=3.0
    )
    assert ("collapsed" in caplog.text) == expects_warning
    assert ("Raise beta" in caplog.text) == expects_warning


def test_bfloat16_preserves_a_small_adapter_delta():
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=0.004, target_modules=["0"], init_lora_weights=False)
    model, inputs = get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 256)), config), torch.randn(2000, 64)

    @torch.no_grad()
    def compute_delta():
        with model.disable_adapter():
            reference_output = model(inputs)
        return (model(inputs).float() - reference_output.float()).flatten()

    exact = compute_delta()
    with torch.autocast("cpu", torch.bfloat16):
        peft_delta = compute_delta()
        with LinearLayers(model).patch_forwards():
            fast_delta = compute_delta()
    assert peft_delta @ exact / (exact @ exact) < 0.5
    assert float(fast_delta @ exact / (exact @ exact)) == pytest.approx(1, abs=0.05)


def test_bfloat16_head_keeps_the_precision_of_large_logits():
    model = build_language_model(vocabulary=64).bfloat16()
    model.lm_head.weight.data[:, 0] = 5
    hidden, tokens = torch.randn(500, 32).index_fill(1, torch.tensor(0), 5).bfloat16(), torch.randint(64, (500, 1))
    exact = (hidden.float() @ model.lm_head.weight.float().T).log_softmax(-1).gather(1, tokens)[:, 0]
    standard = model.lm_head(hidden).float().log_softmax(-1).gather(1, tokens)[:, 0]
    actual = LMHead(model, 1.0).compute_token_log_probs(hidden, tokens[:, 0])
    assert (actual - exact).std() < (standard - exact).std() / 10


@pytest.mark.parametrize(("architecture", "is_upcast"), [("llama", True), ("olmo2", True), ("lfm2", False)])
def test_bfloat16_residual_stream_is_float32_where_supported(architecture, is_upcast):
    model, dtypes = build_language_model(architecture).bfloat16(), []
    policy = Policy(model, build_letter_tokenizer(), temperature=1.0, max_completion_length=8)
    model.model.layers[-1].register_forward_hook(lambda layer, inputs, hidden: dtypes.append(hidden.dtype))
    assert policy.scorer.score_completions([PromptCompletion((1, 2), (3, 0))]).isfinite().all()
    assert dtypes == [torch.float32 if is_upcast else torch.bfloat16]
