"""The judges of a job: its preference models, with the reward functions and penalties that are added to them."""

from collections.abc import Sequence
from dataclasses import replace

from mchf_llm.data.column_selection import ColumnRequest, expand_rows, list_column_names
from mchf_llm.data.records import Prompt
from mchf_llm.data.row_columns import get_columns
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.names import get_judge_name
from mchf_llm.preference.rewards.judge import add_rewards
from mchf_llm.preference.rewards.loading import RewardSources, load_reward_functions
from mchf_llm.preference.rewards.scoring import RewardScorer
from mchf_llm.runs.fingerprints import compute_digest, digest_items
from mchf_llm.training.config import MCHFConfig


class RewardSetup:
    """Loads `reward_funcs`, and validates them against `args`."""

    def __init__(self, reward_funcs: RewardSources, args: MCHFConfig) -> None:
        self.functions = functions = load_reward_functions(reward_funcs)
        weights, step_count = args.reward_weights, args.num_markov_steps
        self._training = RewardScorer(functions, weights, args.length_penalty, args.missing_eos_penalty, step_count)
        # A win rate that included the penalties would rise whenever completions became shorter.
        self._evaluation = RewardScorer(functions, weights, step_count=step_count)

    def build_judges(
        self, judge: PreferenceModel | None, eval_judge: PreferenceModel | None
    ) -> tuple[PreferenceModel | None, PreferenceModel | None]:
        """Return the judge of training and that of the win rate. `eval_judge` is used as it is."""
        training = add_rewards(judge, self._training) if judge or self.functions else None
        return training, eval_judge or add_rewards(judge, self._evaluation)

    def extend_digest(self, judge_digest: str) -> str:
        """Without reward functions the digest is the judge's, which stored runs have."""
        identities = [function.identity for function in self.functions]
        return compute_digest([judge_digest, identities]) if identities else judge_digest

    def format_judge_name(self, source: object) -> str | None:
        return format_judge_name(source, self._evaluation)


def format_judge_name(source: object, scorer: RewardScorer) -> str | None:
    return " + ".join(filter(None, [get_judge_name(source), *scorer.names])) or None


def get_column_request(judge: PreferenceModel | None) -> ColumnRequest:
    return judge.column_request if judge else ColumnRequest()


def select_judge_columns(
    request: ColumnRequest,
    eval_request: ColumnRequest,
    train_prompts: Sequence[Prompt],
    eval_prompts: Sequence[Prompt],
    is_one_dataset: bool,
) -> tuple[list[Prompt], list[Prompt]]:
    """Keep the columns that each split's judge reads. With `is_one_dataset`, either split may lack a sparse column."""
    train_source = [*train_prompts, *eval_prompts] if is_one_dataset else train_prompts
    names, eval_names = request.resolve_names(train_source, "train_dataset"), list[str]()
    if eval_prompts and is_one_dataset:
        eval_names = eval_request.resolve_names(train_source, "train_dataset")
    elif eval_prompts:
        # A template would otherwise be filled in for training, and stay literal for the win rate.
        required = eval_request.required | eval_request.optional.intersection(list_column_names(train_prompts))
        eval_names = replace(eval_request, required=required).resolve_names(eval_prompts, "eval_dataset")
    return expand_rows(train_prompts, names), expand_rows(eval_prompts, eval_names)


def digest_columns(*splits: Sequence[Prompt]) -> str:
    return digest_items(columns for prompts in splits for columns in map(get_columns, prompts) if columns)
