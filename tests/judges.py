"""Judge functions that tests load as FILE.py:FUNCTION."""

import numpy as np

ROCK_PAPER_SCISSORS = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]])


def compute_cycle(prompt, completions):
    """Return a preference cycle over first letters, reversed if the prompt starts with c."""
    letter_indices = ["abc".find(completion[:1]) % 3 for completion in completions]
    return ROCK_PAPER_SCISSORS[np.ix_(letter_indices, letter_indices)] * (-1.0 if prompt[0] == "c" else 1.0)


def compute_reward_log_odds(completions):
    rewards = np.array([completion[1:].count("b") for completion in completions])
    return rewards[None, :] - rewards[:, None]


def strongly_cyclic(prompt, completions):
    return 1.0 * compute_cycle(prompt, completions) + 0.15 * compute_reward_log_odds(completions)


def mildly_cyclic(prompt, completions):
    """The seminorm is 0.5, since the reward term does not change it."""
    return 0.5 * compute_cycle(prompt, completions) + 0.15 * compute_reward_log_odds(completions)


def divisive(prompt, completions):
    """MCHF, NLHF and RLHF converge to distant distributions on this judge."""
    starts_with_a = np.array([completion[:1] in "a" for completion in completions], dtype=float)
    return (
        compute_cycle(prompt, completions)
        + 0.4 * compute_reward_log_odds(completions)
        + 0.6 * (starts_with_a - starts_with_a[:, None])
    )


def transitive(prompt, completions):
    return 0.7 * compute_reward_log_odds(completions)


def bradley_terry(prompt, completions):
    """A reward that differs between the prompts."""
    rewards = np.array([0.6 * completion.count(prompt[0]) - 0.3 * completion.count("b") for completion in completions])
    return rewards[None, :] - rewards[:, None]


def classify_by_prefix(completions, prefixes):
    """Return the index of the first of `prefixes` that each completion starts with, or `len(prefixes)`."""
    return np.array([[*map(completion.startswith, prefixes), True].index(True) for completion in completions])


def compute_vote_log_odds(ranks):
    """Return the log-odds of the smoothed vote fractions. `ranks` is voters × completions, and lower is better."""
    votes = (ranks[:, None, :] < ranks[:, :, None]).sum(0) + 0.5
    return np.log(votes / votes.T)


def five_voters(prompt, completions):
    """Three voters rank A > B > rest, and two B > rest > A. The enumerable model gives A 15% and B 8%."""
    ranks = np.array([[0, 1, 2]] * 3 + [[2, 0, 1]] * 2)
    return compute_vote_log_odds(ranks[:, classify_by_prefix(completions, ["ab", "ac"])])


def rare_unanimous(prompt, completions):
    """Five voters agree on a ranking of four classes. The enumerable model gives the best 4%."""
    return compute_vote_log_odds(np.tile(classify_by_prefix(completions, ["bc", "ba", "aa"]), (5, 1)))


def rare_cyclic(prompt, completions):
    """Three classes form a preference cycle and beat the rest. The one with the highest mean utility has 6%."""
    margins = np.array([[0, 0, 0.2, 0], [0.5, 0, 0, 0], [0, 0.5, 0, 0], [1, 0.6, 0.4, 0]])
    classes = classify_by_prefix(completions, ["ca", "aa", "b"])
    return (margins - margins.T)[np.ix_(classes, classes)]
