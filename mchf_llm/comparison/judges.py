"""The judges of a comparison. Each run loads its own, so that no run's time benefits from another's."""

from mchf_llm.api.judge_setup import RewardSetup, select_judge_columns
from mchf_llm.data.column_selection import ColumnRequest, get_row_key, list_column_names
from mchf_llm.data.records import Prompt
from mchf_llm.data.row_columns import attach_columns, get_columns
from mchf_llm.errors import InputError
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.names import digest_judge_sources, get_judge_name
from mchf_llm.preference.registry import JudgeSource, load_preference_model
from mchf_llm.preference.rewards.loading import RewardSources
from mchf_llm.training.config import MCHFConfig


class ComparisonJudges:
    def __init__(
        self, source: JudgeSource | None, eval_source: JudgeSource | None, reward_funcs: RewardSources, args: MCHFConfig
    ) -> None:
        self.source, self.eval_source, self.args = source, eval_source, args
        self.rewards = RewardSetup(reward_funcs, args)
        if source is None and not self.rewards.functions:
            raise InputError("a comparison needs a judge; set preference_model or reward_funcs")
        self.eval_name = get_judge_name(eval_source) or self.rewards.format_judge_name(source)

    def compute_digest(self) -> str:
        return self.rewards.extend_digest(digest_judge_sources([self.source, self.eval_source]))

    def load_judges(self) -> tuple[PreferenceModel, PreferenceModel]:
        """Return the judge of training, and the same judge without the penalties."""
        base = None if self.source is None else load_preference_model(self.source, self.args.device, self.args.dtype)
        judge, default_eval_judge = self.rewards.build_judges(base, None)
        assert judge is not None
        assert default_eval_judge is not None
        return judge, default_eval_judge

    def select_columns(
        self, train_prompts: list[Prompt], eval_prompts: list[Prompt], is_one_dataset: bool
    ) -> tuple[list[Prompt], list[Prompt]]:
        """Keep the columns of both judges in both splits, for tuning and for best-of-N selection."""
        if not list_column_names([*train_prompts, *eval_prompts]):
            return train_prompts, eval_prompts
        request = eval_request = self.load_judges()[0].column_request
        if self.eval_source is not None:
            eval_request = load_preference_model(self.eval_source, self.args.device, self.args.dtype).column_request
        request = ColumnRequest.merge_requests([request, eval_request])
        train_prompts, eval_prompts = select_judge_columns(
            request, request, train_prompts, eval_prompts, is_one_dataset
        )
        # Each run evaluates a prompt once for each combination of the evaluation judge's columns alone.
        keys = (
            get_row_key(attach_columns(each, eval_request.filter_columns(get_columns(each)))) for each in eval_prompts
        )
        return train_prompts, list(dict(zip(keys, eval_prompts, strict=True)).values())
