"""Five rule-based voters. Three prefer blue to every other outcome, but red has the highest mean result."""

from functools import partial

from mchf_llm.data.records import Prompt
from mchf_llm.preference.judges.panel import MajorityJudge

MAJORITY_CHOICE, REWARD_CHOICE, OTHER = "blue", "red", "other"
OUTCOMES = (MAJORITY_CHOICE, REWARD_CHOICE, OTHER)
# A finite set of completions selects each option, so an option's probability can be computed without sampling.
SPELLINGS = {
    option: [word + suffix for word in (option, option.capitalize()) for suffix in ("", ".")]
    for option in (MAJORITY_CHOICE, REWARD_CHOICE)
}
# Best first.
RANKINGS = 3 * [(MAJORITY_CHOICE, REWARD_CHOICE, OTHER)] + 2 * [(REWARD_CHOICE, OTHER, MAJORITY_CHOICE)]


def classify_completion(completion: str) -> str:
    """Return the element of `OUTCOMES` that `completion` selects. Green, and any longer text, is `OTHER`."""
    return next((option for option, spellings in SPELLINGS.items() if completion in spellings), OTHER)


def score_by_ranking(ranking: tuple[str, ...], prompt: Prompt, completion: str) -> float:
    return -ranking.index(classify_completion(completion))


VOTERS = MajorityJudge([partial(score_by_ranking, ranking) for ranking in RANKINGS])
