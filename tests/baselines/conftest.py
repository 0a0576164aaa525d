import pytest

from mchf_llm import DPOConfig
from tests.exact import PROMPTS
from tests.judges import bradley_terry


@pytest.fixture
def trainer_factory(enumerable_model, tmp_path):
    def build_trainer(
        trainer_class, dataset=PROMPTS * 3, judge=bradley_terry, model=enumerable_model, name="run", **options
    ):
        options = {"num_markov_steps": 2, "max_completion_length": 3, "learning_rate": 2e-3, **options}
        return trainer_class(model, judge, DPOConfig(str(tmp_path / name), **options), dataset)

    return build_trainer
