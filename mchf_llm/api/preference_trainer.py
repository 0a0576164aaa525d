"""Training a preference model: split, fit, calibrate, evaluate and save."""

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import TrainerCallback, set_seed

from mchf_llm.api.base_trainer import BaseTrainer
from mchf_llm.api.run_context import RunContext
from mchf_llm.data.reading import read_comparisons
from mchf_llm.data.records import Comparison, deduplicate_prompts, extract_answer, get_voter
from mchf_llm.data.sources import Source, get_dataset_name
from mchf_llm.data.splits import exclude_training_prompts, split_by_prompt
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import get_revision, wrap_load_errors
from mchf_llm.modeling.quantization import silence_bitsandbytes
from mchf_llm.optimization.checkpointing import list_checkpoints
from mchf_llm.optimization.epoch_evaluation import EpochEvaluation
from mchf_llm.optimization.evaluation_events import prefix_metrics
from mchf_llm.policy.checkpoint import Checkpoint, reject_unused_options
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.preference.learned.batches import form_batches, form_cross_batches
from mchf_llm.preference.learned.continuation import (
    CALIBRATION_PRIOR_STD,
    LEARNING_RATE_FACTOR,
    MIN_INITIAL_SCALE,
    InitialModel,
    resolve_config,
)
from mchf_llm.preference.learned.fitting import fit_network
from mchf_llm.preference.learned.group_metrics import calibrate_and_evaluate_groups
from mchf_llm.preference.learned.membership import Membership, build_membership
from mchf_llm.preference.learned.model import (
    CONFIG_FILE,
    POOLER,
    GroupedModel,
    get_model_class,
    load_learned_model,
)
from mchf_llm.preference.metrics import compute_pair_metrics, fit_calibration_scale
from mchf_llm.preference.scoring import predict_pairs
from mchf_llm.report.result_warnings import build_length_baseline_warnings
from mchf_llm.runs.directory import TEMPORARY_DIRECTORY, TRAINING_FILE
from mchf_llm.runs.fingerprints import digest_adapter_config, digest_items, digest_weights
from mchf_llm.runs.provenance import get_recorded_revisions
from mchf_llm.runs.resume import ResumeValidator
from mchf_llm.utils.atomic_io import read_json, remove_path, write_into_directory, write_json
from mchf_llm.utils.distributed import broadcast_object
from mchf_llm.utils.input_version import use_input_version, uses_legacy_inputs

logger = logging.getLogger(__name__)

MAX_VALIDATION_PROMPTS = 2000
METRICS_FILE = "metrics.json"
ANNOTATORS_FILE = "annotators.jsonl"


def _digest_pairs(pairs: Iterable[Comparison]) -> str:
    return digest_items((*pair, voter) if (voter := get_voter(pair)) else pair for pair in pairs)


def _resolve_revision(name: str, requested: str | None, previous_record: dict[str, Any]) -> str | None:
    recorded_revisions = get_recorded_revisions(previous_record, requested)
    with wrap_load_errors("model", name):
        revision = get_revision(name, revision=recorded_revisions.get(name, requested))
    reject_unused_options([Checkpoint(name, revision)], requested, None)
    return revision


def _name_evaluation_metrics(metrics: dict[str, float | None], prefix: str) -> dict[str, float]:
    """transformers' callbacks and configs call the log loss `eval_loss`."""
    return prefix_metrics({"loss": metrics["eval_log_loss"], **metrics}, prefix)


class PreferenceTrainer(BaseTrainer):
    """Trains a preference model on labelled pairs, calibrates it and saves it in `args.output_dir`.

    Args:
        model: The path or Hub id of a backbone, or of an earlier preference model to continue from.
        args: The training options.
        train_dataset: The labelled pairs, as an object, a path or a Hub id. The validation split, on which the model
            is calibrated, always comes from this dataset.
        eval_dataset: Labelled pairs that are used only to compute the reported metrics, except those whose prompt is
            in `train_dataset`. Default: the validation split.
        peft_config: An adapter to train and then merge. It overrides the `lora_*` options of `args`.
        callbacks: `transformers.TrainerCallback` objects that receive the training events, and `on_evaluate` after
            each epoch.

    Raises:
        InputError: An input is invalid, or `args.output_dir` holds a run with a different config.
    """

    def __init__(
        self,
        model: str | Path,
        args: PreferenceConfig,
        train_dataset: Source,
        eval_dataset: Source | None = None,
        peft_config: PeftConfig | None = None,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.directory = Path(args.output_dir)
        if args.allow_changes and (self.directory / CONFIG_FILE).exists():
            raise InputError(
                f"output_dir {self.directory} holds a finished model; remove allow_changes, or choose a new output_dir"
            )
        validator = ResumeValidator(self.directory / TRAINING_FILE, args, self._has_progress)
        args, previous_record = validator.restore_stored_defaults(), validator.read_previous_record()
        self._revision = _resolve_revision(str(model), args.model_revision, previous_record)
        # A job that started with a new head on a preference model's backbone resumes as it started.
        can_continue = previous_record.get("is_continued", not previous_record)
        self._initial_model = InitialModel.find_model(str(model), self._revision, args) if can_continue else None
        self.args = args = resolve_config(args, self._initial_model)
        if self._initial_model:
            logger.info("Continuing from the preference model %s, with learning_rate=%g.", model, args.learning_rate)
        super().__init__(args, callbacks)
        self._require_validation_split()
        criterion = str(self._events.criterion) if args.load_best_model_at_end else None
        self.context = RunContext(args, validator, best_model=criterion)
        self._record = {
            "backbone": str(model),
            "backbone_revision": self._revision,
            "is_continued": self._initial_model is not None,
            "dataset": get_dataset_name(train_dataset),
        }
        with validator.use_stored_input_version():
            self.train_pairs, self.validation_pairs = self._split_pairs(self._read_pairs(train_dataset, "train"))
            self.eval_pairs = [] if eval_dataset is None else self._read_eval_pairs(eval_dataset)
        self.context.extend_resume_config(
            train_dataset=_digest_pairs(chain(self.train_pairs, self.validation_pairs)),
            eval_dataset=_digest_pairs(self.eval_pairs),
        )

        self._model_name, self._peft_config, self._has_started_training = (
            model,
            peft_config or args.build_lora_config(),
            False,
        )
        self._build_model()

    def _require_validation_split(self) -> None:
        if (consumer := self._events.metric_consumer) and not self.args.validation_fraction:
            raise InputError(f"{consumer} needs a validation split, but validation_fraction is 0; raise it")

    def _read_pairs(self, dataset: Source, split: str) -> list[Comparison]:
        """Without `include_reasoning`, return the final answers, and drop a pair that differs only in its reasoning."""
        pairs = read_comparisons(dataset, split, self.args.voter_column)
        if self.args.include_reasoning or uses_legacy_inputs():
            return pairs
        answer_pairs = []
        for pair in pairs:
            answer_a, answer_b = extract_answer(pair.response_a), extract_answer(pair.response_b)
            if answer_a != answer_b or pair.response_a == pair.response_b:
                answer_pairs.append(pair._replace(response_a=answer_a, response_b=answer_b))
        if dropped_count := len(pairs) - len(answer_pairs):
            message = f"{dropped_count} of {len(pairs)} pairs differ only in their reasoning"
            if not answer_pairs:
                raise InputError(f"{message}, which the model does not read; set include_reasoning")
            logger.warning("%s, and were dropped. To use them, set include_reasoning.", message)
        return answer_pairs

    def _read_eval_pairs(self, dataset: Source) -> list[Comparison]:
        training_prompts = (pair.prompt for pair in chain(self.train_pairs, self.validation_pairs))
        return exclude_training_prompts(self._read_pairs(dataset, "test"), attrgetter("prompt"), training_prompts)

    def _build_model(self) -> None:
        args, model, peft_config = self.args, self._model_name, copy.deepcopy(self._peft_config)
        set_seed(args.seed)
        # Trainable weights stay in float32, where small updates are not lost to rounding.
        dtype = args.dtype if peft_config else torch.float32
        group_weights = self._initial_model.group_weights if self._initial_model else None
        self._membership = build_membership(self.train_pairs, args, group_weights)
        group_weights = self._membership.group_weights if self._membership else group_weights
        self.model = get_model_class(args.cross_encoder, bool(group_weights)).from_backbone(
            model, args.cyclic_dim, args.max_length, dtype, self._revision, group_weights
        )
        self.model.include_reasoning = args.include_reasoning
        self.model.encoder.configure_chat_template(self.context.template_options)
        network = self.model.network
        initial_weights = [weight for name, weight in network.backbone.named_parameters() if POOLER not in name]
        if self._initial_model:
            self._initial_model.initialize_head(network.head)
            initial_weights += network.head.state_dict().values()
        self.context.extend_resume_config(
            model_name_or_path=digest_weights(initial_weights),
            peft_config=peft_config and digest_adapter_config(peft_config),
        )
        if peft_config:
            with wrap_load_errors("adapter config for", model), silence_bitsandbytes():
                network.backbone = get_peft_model(network.backbone, peft_config)
        for name, weight in network.named_parameters():
            if POOLER in name.split("."):
                weight.requires_grad_(False)

    def _has_progress(self) -> bool:
        return (self.directory / CONFIG_FILE).exists() or bool(list_checkpoints(self.directory / TEMPORARY_DIRECTORY))

    def train(self) -> dict[str, float | None]:
        """Train and save the model, resuming from `output_dir` if it holds a checkpoint or a finished model.

        Returns:
            The metrics that are written to `metrics.json`.
        """
        self._require_validation_split()
        with self.context.open_run(self._record, self.model.network, self._events.fit_callbacks) as loggers:
            if broadcast_object(self.args, (self.directory / CONFIG_FILE).exists()):
                logger.info("%s holds the finished model.", self.directory)
                self.model = load_learned_model(self.directory, self.args.device, self.args.dtype)
                metrics = read_json(self.directory / METRICS_FILE)
            else:
                metrics = self._fit_model(loggers.callbacks)
                if self.args.process_index == 0:
                    with write_into_directory(self.directory, last=CONFIG_FILE) as temporary_path:
                        self.model.save_pretrained(temporary_path)
                        write_json(temporary_path / METRICS_FILE, metrics)
                        if self._membership and self._membership.is_learned:
                            self._membership.write_annotators(temporary_path / ANNOTATORS_FILE)
            loggers.log_results(metrics)
            if self.args.process_index == 0:
                remove_path(self.directory / TEMPORARY_DIRECTORY)
                for warning in build_length_baseline_warnings(metrics):
                    logger.warning("%s", warning)
        return metrics

    def evaluate(
        self, eval_dataset: Source | None = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate the current model on labelled pairs, and send `on_evaluate`. Nothing is saved or calibrated.

        Args:
            eval_dataset: The pairs, of which those with a training prompt are excluded. By default, the trainer's
                `eval_dataset`, or else the validation split.
            ignore_keys: Accepted for compatibility with `transformers.Trainer`. It has no effect.
            metric_key_prefix: The prefix of the metrics' names.

        Returns:
            The metrics of all pairs, such as `eval_accuracy` and `eval_loss`, which is the log loss.
        """
        with use_input_version(self.context.validator.input_version):
            pairs = self.eval_pairs or self.validation_pairs
            if eval_dataset is not None:
                pairs = self._read_eval_pairs(eval_dataset)
            if not pairs:
                raise InputError("eval_dataset is None and validation_fraction is 0; pass the pairs to evaluate on")
            pairs, log_odds, _ = predict_pairs(self.model, pairs, self.args)
        metrics = _name_evaluation_metrics(compute_pair_metrics(log_odds, pairs), metric_key_prefix)
        self.callback_handler.model = self.model.network
        self._events.send_evaluation(metrics)
        return metrics

    def push_to_hub(self) -> str | None:
        """Publish the model according to the `hub_*` options.

        Returns:
            The repository's URL on the main process, and None on the others.
        """
        return self.context.push_to_hub()

    def _fit_model(self, callbacks: Sequence[TrainerCallback]) -> dict[str, float | None]:
        if self._has_started_training:
            # An earlier call was interrupted and left partly trained weights.
            self._build_model()
        network, self._has_started_training = self.model.network, True
        build_batches = form_cross_batches if self.args.cross_encoder else form_batches
        batches = build_batches(
            self.train_pairs, self.model.encoder, self.args.per_device_train_batch_size, self.args.seed
        )
        texts = [text for batch in batches for text in batch.texts]
        truncated_count = sum(text.is_truncated for text in texts)
        logger.info(
            "Training on %d pairs, as %d texts (%d truncated to %d tokens); %d pairs are held out for validation.",
            len(self.train_pairs),
            len(texts),
            truncated_count,
            self.model.encoder.max_length,
            len(self.validation_pairs),
        )
        initial_metrics = self._evaluate_initial_model()
        network.head.scale.clamp_(min=MIN_INITIAL_SCALE)
        events, directory = self._events, self.directory / TEMPORARY_DIRECTORY
        self.callback_handler.model = network
        is_evaluated = self.validation_pairs and (events.metric_consumer or events.has_listener)
        evaluation = EpochEvaluation(events, network, directory, self._evaluate_epoch if is_evaluated else None)
        callbacks, head_rate_factor = [*callbacks, evaluation], LEARNING_RATE_FACTOR if self._initial_model else 1.0
        result = fit_network(network, batches, self.args, directory, callbacks, self._membership, head_rate_factor)
        evaluation.finish_fit(result)
        # Merging rounds the weights, so it precedes evaluation: the metrics then describe the saved model.
        if isinstance(network.backbone, PeftModel):
            network.backbone = network.backbone.merge_and_unload()

        metrics = self._calibrate_and_evaluate(self._membership, self.eval_pairs) | initial_metrics
        return {**metrics, "train_loss": result.mean_loss, "train_texts_cut": truncated_count}

    def _evaluate_epoch(self) -> dict[str, float]:
        """Return the validation metrics that the current weights would have if saved, and undo their calibration."""
        scale = self.model.network.head.scale
        training_scale = scale.clone()
        metrics = self._calibrate_and_evaluate(copy.deepcopy(self._membership), [])
        scale.copy_(training_scale)
        return _name_evaluation_metrics(metrics, "eval")

    def _evaluate_initial_model(self) -> dict[str, float | None]:
        """Return the metrics of the model that is continued, on the pairs that the result is evaluated on."""
        if not (self._initial_model and (held_out_pairs := self.eval_pairs or self.validation_pairs)):
            return {}
        self.model.network.to(self.args.device)
        pairs, log_odds, _ = predict_pairs(self.model, held_out_pairs, self.args)
        metrics = compute_pair_metrics(log_odds, pairs)
        return {f"initial_{name}": metrics[name] for name in ("eval_accuracy", "eval_log_loss")}

    def _split_pairs(self, pairs: list[Comparison]) -> tuple[list[Comparison], list[Comparison]]:
        if not self.args.validation_fraction:
            return pairs, []
        prompt_count = len(deduplicate_prompts(pair.prompt for pair in pairs))
        if prompt_count == 1:
            raise InputError("the pairs have one prompt, so none can be held out; set validation_fraction to 0")
        requested_count = max(1, round(prompt_count * self.args.validation_fraction))
        validation_count = min(requested_count, prompt_count - 1, MAX_VALIDATION_PROMPTS)
        return split_by_prompt(pairs, attrgetter("prompt"), validation_count, self.args.seed)

    def _calibrate_and_evaluate(
        self, membership: Membership | None, eval_pairs: Sequence[Comparison]
    ) -> dict[str, float | None]:
        prior_std = CALIBRATION_PRIOR_STD if self._initial_model else math.inf
        if membership and isinstance(self.model, GroupedModel):
            splits = self.train_pairs, self.validation_pairs, eval_pairs
            return calibrate_and_evaluate_groups(self.model, membership, *splits, self.args, prior_std)
        metrics: dict[str, float | None] = {}
        if self.validation_pairs:
            # The scale applies to each group's log-odds, before their vote.
            grouped = self.model if isinstance(self.model, GroupedModel) else None
            combine = grouped.combine_groups if grouped else torch.clone
            pairs, log_odds, _ = predict_pairs(self.model, self.validation_pairs, self.args, by_group=bool(grouped))
            scale = fit_calibration_scale(log_odds, pairs, combine, prior_std)
            self.model.network.head.scale.mul_(scale)
            metrics = {**compute_pair_metrics(combine(scale * log_odds), pairs), "calibration_scale": scale}
        if eval_pairs:
            pairs, log_odds, _ = predict_pairs(self.model, eval_pairs, self.args)
            metrics |= compute_pair_metrics(log_odds, pairs)
        return metrics
