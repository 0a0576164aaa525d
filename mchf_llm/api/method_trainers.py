"""The trainers of the methods other than MCHF, and the registry of all trainers."""

import logging

from mchf_llm.api.trainers import MCHFTrainer
from mchf_llm.baselines.config import validate_baseline_config
from mchf_llm.chain.rules import Rule
from mchf_llm.config.reward_options import PENALTY_FIELDS
from mchf_llm.data.reading import read_pairs_if_any
from mchf_llm.data.records import Prompt
from mchf_llm.data.sources import Source
from mchf_llm.errors import InputError
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.step import Method
from mchf_llm.training.targets import Targets

logger = logging.getLogger(__name__)


class NLHFTrainer(MCHFTrainer):
    """Trains towards the Nash equilibrium of the KL-regularized preference game.

    By default each step's target is the equilibrium on its pool. With a numeric `step_size` in an `NLHFConfig`, it is
    one step of mirror descent. The arguments and methods are those of `MCHFTrainer`.
    """

    method = "nlhf"


class RLHFTrainer(MCHFTrainer):
    """Trains towards the KL-regularized optimum of the column-sum reward.

    A completion's reward is its mean utility against samples of the reference model. The arguments and methods are
    those of `MCHFTrainer`.
    """

    method = "rlhf"


class SPPOTrainer(MCHFTrainer):
    """Trains with self-play preference optimization (Wu et al.), which has no KL penalty to the reference model.

    The arguments and methods are those of `MCHFTrainer`.
    """

    method = "sppo"


class _BaselineTrainer(MCHFTrainer):
    """A baseline's pools store the RLHF target, its optimum. TRL is imported on first use, as that is slow."""

    @classmethod
    def build_targets(cls, args: MCHFConfig, rule: Rule | None = None) -> Targets:
        if rule is not None:
            raise InputError(f"rule is not supported by method {cls.method!r}; remove it, or use MCHFTrainer")
        validate_baseline_config(cls.method, args)
        return Targets("rlhf", args, supports_mixture=False)


class DPOTrainer(_BaselineTrainer):
    """Trains with TRL's DPO: offline if `train_dataset` has labelled pairs, and otherwise on the policy's samples.

    A `DPOConfig` can select the mode and the type of labels. The arguments and methods are those of `MCHFTrainer`,
    except that `rule` is not supported, and that offline DPO uses the judge and rewards only for the win rate.
    """

    method = "dpo"

    def _read_train_prompts(self, dataset: Source, has_judge: bool) -> list[Prompt]:
        mode = getattr(self.args, "dpo_mode", "auto")
        if mode == "iterated":
            return super()._read_train_prompts(dataset, has_judge)
        prompts, self.pairs = read_pairs_if_any(dataset)
        if not self.pairs and (mode == "offline" or not has_judge):
            raise InputError(
                f"dpo_mode is {mode!r}, but train_dataset has no labelled pairs; add pairs, or set "
                "dpo_mode='iterated' with a preference_model"
            )
        if self.pairs and (penalties := [name for name in PENALTY_FIELDS if getattr(self.args, name)]):
            raise InputError(
                f"{penalties[0]} applies to sampled completions, but DPO would train on the dataset's labelled pairs; "
                "remove it, or set dpo_mode='iterated'"
            )
        logger.info("DPO on %s.", "the dataset's pairs" if self.pairs else "the policy's samples")
        return prompts

    def _create_method(self, judge: PreferenceModel | None, prompts: list[EncodedPrompt]) -> Method:
        from mchf_llm.baselines.dpo import IteratedDPO, OfflineDPO

        if self.pairs or judge is None:
            return OfflineDPO(self.policy, self.pairs, prompts, self.args)
        return IteratedDPO(self.policy, judge, self.targets, prompts, self.args)


class RLOOTrainer(_BaselineTrainer):
    """Trains with TRL's RLOO, on a reward model's score or on the column-sum reward of any other judge.

    The arguments and methods are those of `MCHFTrainer`, except that `rule` is not supported.
    """

    method = "rloo"

    def _create_method(self, judge: PreferenceModel | None, prompts: list[EncodedPrompt]) -> Method:
        from mchf_llm.baselines.rloo import RLOO

        assert judge is not None
        return RLOO(self.policy, judge, self.targets, prompts, self.args)


TRAINERS = {
    trainer.method: trainer for trainer in (MCHFTrainer, NLHFTrainer, RLHFTrainer, SPPOTrainer, DPOTrainer, RLOOTrainer)
}
