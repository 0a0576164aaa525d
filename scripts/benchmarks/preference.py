"""An epoch of preference learning with every weight trained, and judging. Times include tokenizing."""

import random
from tempfile import mkdtemp

from mchf_llm import MachineConfig, PreferenceConfig, PreferenceTrainer
from mchf_llm.data.reading import read_comparisons
from mchf_llm.data.records import Comparison, as_text
from mchf_llm.preference.learned.model import CrossEncoder, LearnedModel, VectorModel
from mchf_llm.quickstart import DIRECTORY

from benchmarks.cases import Case, build_peer_options
from benchmarks.timing import measure_seconds

# The peer's cost is the same for every pair, so it runs on this many and its time is extrapolated.
PEER_PAIRS = 800
SINGLE_PAIR_COUNT = 480
MAX_LENGTH = 512
TEXTS_PER_BATCH = 32


def _read_pairs(case: Case) -> list[Comparison]:
    """Ties are excluded, as the peer cannot take them."""
    return [pair for pair in read_comparisons(case.data or DIRECTORY / "pairs.jsonl") if pair.p_a != 0.5]


def _build_single_pairs(case: Case) -> list[Comparison]:
    """A numeric prefix makes every prompt distinct."""
    pairs = random.Random(0).choices(_read_pairs(case), k=SINGLE_PAIR_COUNT)
    return [pair._replace(prompt=f"{number} {as_text(pair.prompt)}") for number, pair in enumerate(pairs)]


def time_mchf(case: Case, pairs: list[Comparison] | None = None) -> list[dict[str, float]]:
    rows, samples = [pair._asdict() for pair in pairs or _read_pairs(case)], []
    for _ in range(case.repeats):
        args = PreferenceConfig(
            mkdtemp(dir=case.output_directory),
            validation_fraction=0,
            max_length=MAX_LENGTH,
            num_train_epochs=1,
            per_device_train_batch_size=TEXTS_PER_BATCH,
            disable_tqdm=True,
        )
        samples.append({"seconds": measure_seconds(PreferenceTrainer(case.model, args, rows).train)[0]})
    return samples


def time_reward_trainer(case: Case, pairs: list[Comparison] | None = None) -> list[dict[str, float]]:
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from trl import RewardConfig, RewardTrainer

    pairs, samples = pairs or _read_pairs(case), []
    rows = []
    for prompt, a, b, p_a in random.Random(0).sample(pairs, min(PEER_PAIRS, len(pairs))):
        rows.append(
            {"prompt": as_text(prompt) + " ", "chosen": a if p_a > 0.5 else b, "rejected": b if p_a > 0.5 else a}
        )
    for _ in range(case.repeats):
        model = AutoModelForSequenceClassification.from_pretrained(case.model, num_labels=1)
        tokenizer = AutoTokenizer.from_pretrained(case.model)
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
        args = RewardConfig(
            mkdtemp(dir=case.output_directory),
            num_train_epochs=1,
            per_device_train_batch_size=TEXTS_PER_BATCH // 2,
            max_length=MAX_LENGTH,
            **build_peer_options(case),
        )
        preparation_seconds, trainer = measure_seconds(
            lambda: RewardTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)  # noqa: B023
        )
        seconds = preparation_seconds + measure_seconds(trainer.train)[0]
        samples.append({"seconds": seconds * len(pairs) / len(rows), "timed_fraction": len(rows) / len(pairs)})
    return samples


def time_mchf_on_one_pair(case: Case) -> list[dict[str, float]]:
    return time_mchf(case, _build_single_pairs(case))


def time_reward_trainer_on_one_pair(case: Case) -> list[dict[str, float]]:
    return time_reward_trainer(case, _build_single_pairs(case))


def time_judge(case: Case, model_class: type[LearnedModel] = VectorModel) -> list[dict[str, float]]:
    machine, pairs, generator = MachineConfig(), _read_pairs(case), random.Random(0)
    model = model_class.from_backbone(case.model, PreferenceConfig.cyclic_dim, MAX_LENGTH, machine.dtype)
    model.network.to(machine.device)
    prompts = [pair.prompt for pair in generator.sample(pairs, case.prompts)]
    texts = sorted({pair.response_a for pair in pairs})
    completions = [generator.sample(texts, case.generations) for _ in prompts]
    return [
        {"seconds": measure_seconds(lambda: model.batch_utilities(prompts, completions))[0]}
        for _ in range(case.repeats)
    ]


def time_cross_encoder(case: Case) -> list[dict[str, float]]:
    return time_judge(case, CrossEncoder)
