"""The public trainers, which assemble the datasets, the model, the judge, a method and its evaluation."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, set_seed

from mchf_llm.api.base_trainer import BaseTrainer
from mchf_llm.api.judge_setup import RewardSetup, digest_columns, get_column_request, select_judge_columns
from mchf_llm.api.loading import resolve_model
from mchf_llm.api.policy_setup import create_policy, create_vllm_engine
from mchf_llm.api.run_progress import RunProgress, validate_best_model_metric
from mchf_llm.api.sampling_scope import SamplingScope
from mchf_llm.api.trainer_components import (
    create_evaluator,
    create_run_context,
    load_judge,
    read_judge_metrics,
    should_compile_layers,
)
from mchf_llm.chain.rules import Rule
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.records import Comparison, Prompt
from mchf_llm.data.row_columns import keep_first_row
from mchf_llm.data.sources import Source, get_dataset_name
from mchf_llm.data.splits import split_prompts
from mchf_llm.errors import InputError
from mchf_llm.evaluation.evaluator import Evaluator
from mchf_llm.generation.config import restore_generation_config
from mchf_llm.optimization.evaluation_events import prefix_metrics
from mchf_llm.policy.adapter import load_adapter
from mchf_llm.policy.prompts import EncodedPrompt, encode_and_filter_prompts
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.names import digest_judge, get_judge_name
from mchf_llm.preference.registry import JudgeSource
from mchf_llm.preference.rewards.loading import RewardSources
from mchf_llm.report.html import write_report
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.fingerprints import digest_adapter_config, digest_items
from mchf_llm.runs.selection import CRITERION_KEY
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.distillation import Distillation
from mchf_llm.training.kl_control import KLController
from mchf_llm.training.loop import run_markov_steps
from mchf_llm.training.step import Method, Metrics
from mchf_llm.training.targets import Targets
from mchf_llm.utils.atomic_io import write_into_directory
from mchf_llm.utils.input_version import use_input_version

logger = logging.getLogger(__name__)


class MCHFTrainer(BaseTrainer):
    """Runs the Markov chain from `model`, and distils each step into one LoRA adapter.

    The constructor loads and validates the inputs. If `args.output_dir` holds an earlier run with the same inputs and
    config, `train` resumes it.

    Args:
        model: The reference model: a path, a Hub id or a loaded model. A trained adapter is merged into its base model.
        preference_model: The judge: a `PreferenceModel`, a function, or anything else that `load_preference_model`
            accepts. It is optional with `reward_funcs`, and in offline DPO.
        args: The config of the run. By default, `MCHFConfig()`.
        train_dataset: The training prompts: a path, a Hub id, a `DataSet`, a `datasets.Dataset` or an iterable of rows.
        eval_dataset: The prompts on which the win rate is measured after each step. By default, `args.num_eval_prompts`
            prompts are held out of `train_dataset`. A prompt that is also in `train_dataset` is excluded.
        processing_class: The tokenizer. By default, it is loaded from the model's directory or repository.
        peft_config: A `LoraConfig`, which replaces the `lora_*` fields of `args`.
        callbacks: `TrainerCallback`s, which receive the events of every step's optimization, and `on_evaluate`.
        eval_preference_model: The judge of the win rate. By default, `preference_model` and `reward_funcs`.
        rule: A function that replaces the method's update rule. It takes a `State`, and returns
            `log(next policy / ref)` of each completion, up to a constant per prompt.
        reward_funcs: One or more of TRL's reward functions, `f(prompts, completions, completion_ids, **columns)`, or
            their names as `FILE.py:FUNCTION`. The difference of their weighted sum is added to the judge's log-odds.

    Attributes:
        model: The `PeftModel` whose adapter is trained.
        args: The config of the run.

    Raises:
        InputError: If an input or an option is invalid, or `args.output_dir` holds a different run.
    """

    method = "mchf"
    pairs: Sequence[Comparison] = ()

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        preference_model: JudgeSource | None = None,
        args: MCHFConfig | None = None,
        train_dataset: Source | None = None,
        eval_dataset: Source | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: Sequence[TrainerCallback] = (),
        eval_preference_model: JudgeSource | None = None,
        rule: Rule | None = None,
        reward_funcs: RewardSources = None,
    ) -> None:
        if train_dataset is None:
            raise InputError("train_dataset is None; pass the training prompts")
        args = args or MCHFConfig()
        # The cheapest inputs come first, and each is checked against the stored run as soon as it is loaded.
        self.run_directory = RunDirectory(args.output_dir)
        self._run_context, args = create_run_context(self.run_directory, args)
        self.args = args
        super().__init__(args, callbacks)
        self.targets = self.build_targets(args, rule)
        method_name = self.targets.name if rule else self.method
        self._run_context.extend_resume_config(method=method_name)
        with self._run_context.validator.use_stored_input_version():
            self._rewards = rewards = RewardSetup(reward_funcs, args)
            has_judge = preference_model is not None or bool(rewards.functions)
            splits = self._load_datasets(train_dataset, eval_dataset, has_judge)
            self._vllm_engine = create_vllm_engine(args)
            judge, eval_judge = self._load_judges(preference_model, eval_preference_model)
            train_split, eval_split = self._select_columns(judge, eval_judge, *splits, eval_dataset is None)
            validate_best_model_metric(self._events, bool(eval_split) and eval_judge is not None)
            self._load_policy(model, processing_class, peft_config)
            train_prompts, eval_prompts = self._encode_prompts(train_split, eval_split)

            self.step_runner = self._create_method(judge, train_prompts)
        self._kl_controller = KLController(self.policy, judge, train_prompts, args) if args.target_kl else None
        self._train_prompts, self._eval_judge = train_prompts, eval_judge
        self.evaluator = create_evaluator(
            self.policy, self._eval_judge, train_prompts, eval_prompts, args, self.run_directory
        )
        self.callback_handler.model, self.callback_handler.processing_class = self.model, self.policy.tokenizer
        self._sampling_scope = SamplingScope(self.policy, self._reference, self._vllm_engine, args)
        self._loaded_step = 0
        self._initial_weights: dict[str, Tensor] = {}
        self._run_metadata: dict[str, Any] = {
            "method": method_name,
            "kernel_steps": self.targets.kernel_steps,
            **self._reference.record,
            **self._model_metadata,
            "preference_model": rewards.format_judge_name(preference_model),
            "eval_preference_model": get_judge_name(eval_preference_model)
            or rewards.format_judge_name(preference_model),
            "preference_metrics": self._judge_metrics,
            CRITERION_KEY: self._events.criterion._asdict() if args.load_best_model_at_end else None,
            "chat_template": self._run_context.template_options.template,
            "dataset": get_dataset_name(train_dataset),
            "prompts": {
                "training": len(train_prompts),
                "held_out": len(eval_prompts),
                "too_long": len(train_split) + len(eval_split) - len(train_prompts) - len(eval_prompts),
            },
            "stop_token_ids": sorted(self.policy.stop_ids),
            "context_length": self.policy.network.context_length,
        }
        self.policy.generation_config = restore_generation_config({**self._run_metadata, "settings": args.to_record()})

    def train(self) -> list[Metrics]:
        """Run every Markov step that `args.output_dir` does not hold yet.

        Each step is saved, evaluated and logged when it ends. `args.output_dir` gets `report.html` and the last step's
        adapter or, with `load_best_model_at_end`, the best step's, which `model` then holds too.

        Returns:
            The metrics of every step of the run, as in `metrics.jsonl`.

        Raises:
            InputError: If training diverges, a write fails, or the judge fails.
        """
        rows: list[Metrics] = []
        validate_best_model_metric(self._events, self.evaluator.judge is not None)
        logger.info("%s", self._format_start_message())
        self._reset_adapter()
        with (
            self._run_context.open_run(self._run_metadata, self.model, self._events.fit_callbacks) as loggers,
            self._sampling_scope.open_sampler(self._prompt_ids, holds_lock=True),
        ):
            progress = RunProgress(self._events, self.run_directory, self.targets.pool_size)
            if should_compile_layers(self.policy, self._run_metadata["prompts"]["training"], self.args):
                self.policy.compile_layers()
            for rows in run_markov_steps(
                self.step_runner,
                self.policy,
                self.args,
                self.evaluator.evaluate_step,
                loggers.callbacks,
                self._kl_controller,
            ):
                self._loaded_step = len(rows)
                self._load_step(progress.find_result_step(rows))
                self.save_model()
                self._load_step(len(rows))
                loggers.log_step(self.run_directory, rows)
                if self._run_context.publisher:
                    self._run_context.publisher.push_in_background()
                if progress.add_steps(rows):
                    break
            self._load_step(progress.find_result_step(rows))
            progress.log_result()
            if self.args.process_index == 0:
                write_report(self.run_directory.path)
        return rows

    def evaluate(
        self, eval_dataset: Source | None = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate the current weights of `model` against the reference model, and send `on_evaluate`.

        Nothing is saved. Before `train`, the weights are the reference model's, even if `args.output_dir` holds a run.

        Args:
            eval_dataset: The prompts, of which those in `train_dataset` are excluded. By default, the run's.
            ignore_keys: Accepted for compatibility with `transformers.Trainer`. It has no effect.
            metric_key_prefix: The prefix of the metrics' names.

        Returns:
            The evaluation metrics of `metrics.jsonl`, such as `eval_win_rate` and `eval_kl`.
        """
        with use_input_version(self._run_context.validator.input_version), TemporaryDirectory() as directory:
            evaluator = self._create_extra_evaluator(eval_dataset, RunDirectory(directory))
            prompt_ids = [*self._prompt_ids, *(prompt.ids for prompt in evaluator.prompts)]
            with self._sampling_scope.open_sampler(prompt_ids, holds_lock=False):
                # The step selects the seeds, and those of step 0 are the reference model's.
                metrics = prefix_metrics(evaluator.evaluate_step(self._loaded_step or 1), metric_key_prefix)
        self._events.send_evaluation(metrics)
        return metrics

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Save the adapter, its generation config and the tokenizer. `train` does this after every step.

        Args:
            output_dir: The directory to write to. By default, `args.output_dir`.
        """
        if self.args.process_index == 0:
            with write_into_directory(Path(output_dir or self.run_directory.path)) as temporary_directory:
                self.policy.save_adapter(temporary_directory)
                self._reference.original_tokenizer.save_pretrained(temporary_directory)

    def push_to_hub(self) -> str | None:
        """Upload the finished steps to the Hugging Face Hub, as configured by the `hub_*` fields of `args`.

        Returns:
            The repository's URL on the main process, and `None` on other processes.
        """
        return self._run_context.push_to_hub()

    @classmethod
    def build_targets(cls, args: MCHFConfig, rule: Rule | None = None) -> Targets:
        """Validate `args` for this method, without loading any model.

        Args:
            args: The config of the run.
            rule: A custom update rule, if any.

        Returns:
            The object that computes each step's target.
        """
        return Targets(rule or cls.method, args)

    def _load_datasets(
        self, train_dataset: Source, eval_dataset: Source | None, has_judge: bool
    ) -> tuple[Sequence[Prompt], Sequence[Prompt]]:
        train_split, eval_split = split_prompts(
            self._read_train_prompts(train_dataset, has_judge),
            None if eval_dataset is None else read_prompts(eval_dataset, split="test"),
            self.args.num_eval_prompts,
            self.args.seed,
        )
        self._run_context.extend_resume_config(
            train_dataset=digest_items([*train_split, *self.pairs]), eval_dataset=digest_items(eval_split)
        )
        return train_split, eval_split

    def _read_train_prompts(self, dataset: Source, has_judge: bool) -> list[Prompt]:
        if not has_judge:
            raise InputError(
                f"{self.method} needs a preference_model or reward_funcs to judge its samples, but has neither"
            )
        return read_prompts(dataset)

    def _load_judges(
        self, source: JudgeSource | None, eval_source: JudgeSource | None
    ) -> tuple[PreferenceModel | None, PreferenceModel | None]:
        judge, eval_judge = load_judge(source, self.args), load_judge(eval_source, self.args)
        self._run_context.extend_resume_config(
            preference_model=self._rewards.extend_digest(digest_judge(source, judge)),
            eval_preference_model=digest_judge(eval_source, eval_judge),
        )
        self._judge_metrics = read_judge_metrics(source, judge)
        return self._rewards.build_judges(judge, eval_judge)

    def _select_columns(
        self,
        judge: PreferenceModel | None,
        eval_judge: PreferenceModel | None,
        train_split: Sequence[Prompt],
        eval_split: Sequence[Prompt],
        is_one_dataset: bool,
    ) -> tuple[list[Prompt], list[Prompt]]:
        # Offline DPO judges training prompts only to estimate beta, and needs each of them once.
        judge = judge if not self.pairs or self.args.target_kl else None
        train_split = list(map(keep_first_row, train_split)) if self.pairs else train_split
        splits = select_judge_columns(
            get_column_request(judge), get_column_request(eval_judge), train_split, eval_split, is_one_dataset
        )
        self._run_context.extend_resume_config(judge_columns=digest_columns(*splits))
        return splits

    def _load_policy(
        self,
        source: str | Path | PreTrainedModel | PeftModel,
        tokenizer: PreTrainedTokenizerBase | None,
        peft_config: PeftConfig | None,
    ) -> None:
        args, validator = self.args, self._run_context.validator
        previous_record = validator.read_previous_record()
        template_date = validator.resolve_template_date(args.template_date)
        set_seed(args.seed)
        self._reference = reference = ReferenceModel(
            resolve_model(source, args, previous_record),
            args.dtype,
            tokenizer,
            args.device if args.load_in_4bit else None,
            is_for_training=True,
            previous_record=previous_record,
        )
        reference.configure_chat_template(self._run_context.template_options, template_date)
        self._run_context.extend_resume_config(model_name_or_path=reference.digest)
        self.model = reference.add_adapter(
            peft_config, args.build_lora_config("CAUSAL_LM"), self.run_directory.reference_model_path
        )
        self._run_context.extend_resume_config(peft_config=digest_adapter_config(self.model.active_peft_config))
        base_digest = reference.compute_base_digest(previous_record)
        self._model_metadata = {"base_model_digest": base_digest, "template_date": template_date}
        self.policy = create_policy(reference, self._vllm_engine, args)

    def _encode_prompts(
        self, train_split: Sequence[Prompt], eval_split: Sequence[Prompt]
    ) -> tuple[list[EncodedPrompt], list[EncodedPrompt]]:
        train_prompts = encode_and_filter_prompts(self.policy, train_split, self.args.max_prompt_length, "training")
        eval_prompts = encode_and_filter_prompts(self.policy, eval_split, self.args.max_prompt_length, "held-out")
        self._prompt_ids = [prompt.ids for prompt in (*train_prompts, *eval_prompts)]
        self._run_context.extend_resume_config(
            tokenizer=digest_items([sorted(self.policy.stop_ids), *self._prompt_ids])
        )
        return train_prompts, eval_prompts

    def _create_method(self, judge: PreferenceModel | None, prompts: list[EncodedPrompt]) -> Method:
        assert judge is not None
        return Distillation(self.policy, judge, self.targets, prompts, self.args)

    def _create_extra_evaluator(self, dataset: Source | None, directory: RunDirectory) -> Evaluator:
        if dataset is None:
            evaluator = copy.copy(self.evaluator)
            evaluator.run = directory
            return evaluator
        train_split = [prompt.source for prompt in self._train_prompts]
        _, split = split_prompts(train_split, read_prompts(dataset, split="test"), None, self.args.seed)
        split = get_column_request(self._eval_judge).select_columns(split, "eval_dataset")
        prompts = encode_and_filter_prompts(self.policy, split, self.args.max_prompt_length, "held-out")
        return create_evaluator(self.policy, self._eval_judge, self._train_prompts, prompts, self.args, directory)

    def _load_step(self, step: int) -> None:
        if step != self._loaded_step:
            load_adapter(self.model, self.run_directory.get_step_path(step))
            self._loaded_step = step

    def _format_start_message(self) -> str:
        train_count, eval_count = (self._run_metadata["prompts"][split] for split in ("training", "held_out"))
        prompts_per_step = self.args.prompts_per_step or train_count
        per_step = f", {prompts_per_step} per step" if prompts_per_step < train_count else ""
        hint = "" if eval_count else " For a win rate, set num_eval_prompts or give an evaluation dataset."
        return f"Training on {train_count} prompts{per_step}, with {eval_count} held out.{hint}"

    def _reset_adapter(self) -> None:
        """An earlier call of `train` may have been interrupted during the first step."""
        weights, self._loaded_step = self.policy.get_adapter_weights(), 0
        if not self._initial_weights:
            self._initial_weights = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
        for name, weight in weights.items():
            weight.copy_(self._initial_weights[name])
