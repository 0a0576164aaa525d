"""The options that name a command's models and datasets."""

from dataclasses import MISSING, dataclass, replace
from typing import Any

from mchf_llm.cli.dataset_options import COLUMNS_HELP, CONFIG_HELP, SPLIT_HELP, WINNERS_HELP, build_dataset
from mchf_llm.config.base import declare_option
from mchf_llm.config.groups import INPUTS
from mchf_llm.data.sources import DataSet
from mchf_llm.errors import InputError

JUDGE_HELP = "The judge: a directory or Hub id, FILE.py:FUNCTION, llm:MODEL, a server URL, or a YAML file."
REWARD_FUNCS_HELP = (
    "TRL-style reward functions, alone or added to the judge: FILE.py:FUNCTION, an import path, or a name in "
    "trl.rewards."
)
JSON_HELP = "Print the result as JSON."


def declare_input(default: Any, description: str) -> Any:
    """Declare an option of the `--help` group for models and data. With the default `MISSING` it is required."""
    return declare_option(default, description, group=INPUTS)


@dataclass(kw_only=True)
class DataInputs:
    dataset_config: str | None = declare_input(None, CONFIG_HELP)
    dataset_columns: list[str] | None = declare_input(None, COLUMNS_HELP)
    dataset_winners: list[str] | None = declare_input(None, WINNERS_HELP)

    def build_dataset(self, name: str, split: str | None) -> DataSet:
        return build_dataset(name, split, self)


@dataclass(kw_only=True)
class Inputs(DataInputs):
    model_name_or_path: str = declare_input(MISSING, "The model to train from: a directory or a Hub id.")
    dataset_name: str = declare_input(MISSING, "The training dataset: a file, a directory, a Hub id or a mixture.")
    dataset_train_split: str = declare_input("train", "The split to train on, in a dataset directory or Hub dataset.")
    eval_dataset_name: str | None = declare_input(
        None, "The evaluation dataset. Default: prompts held out of the training dataset."
    )
    dataset_test_split: str = declare_input("test", "The split of eval_dataset_name, if it is a directory or a Hub id.")

    @property
    def train_dataset(self) -> DataSet:
        return self.build_dataset(self.dataset_name, self.dataset_train_split)

    @property
    def eval_dataset(self) -> DataSet | None:
        if self.eval_dataset_name is None:
            return None
        dataset = self.build_dataset(self.eval_dataset_name, self.dataset_test_split)
        return dataset if self.eval_dataset_name == self.dataset_name else replace(dataset, config=None)


@dataclass(kw_only=True)
class TrainingInputs(Inputs):
    dry_run: bool = declare_option(
        False,
        "Print the resolved config, a rendered prompt and a memory estimate, without loading weights. "
        "`train` also checks the judge, and states its requests and tokens.",
    )


@dataclass(kw_only=True)
class InferenceInputs(DataInputs):
    model_name_or_path: str = declare_input(MISSING, "The model to sample from: a directory, a run or a Hub id.")
    preference_model: str = declare_input(MISSING, JUDGE_HELP)
    prompt: str | None = declare_input(None, "A single prompt, instead of a dataset.")
    dataset_name: str | None = declare_input(None, "The prompt dataset: a file, a directory or a Hub id.")
    dataset_split: str = declare_input("train", SPLIT_HELP)
    json: bool = declare_option(False, JSON_HELP)

    @property
    def prompts(self) -> DataSet | list[dict[str, str]]:
        if self.prompt is not None and self.dataset_name is None:
            return [{"prompt": self.prompt}]
        if self.prompt is None and self.dataset_name is not None:
            return self.build_dataset(self.dataset_name, self.dataset_split)
        raise InputError("give either --prompt or --dataset_name, but not both")
