"""The `mchf sample` command."""

import json
from collections.abc import Sequence

from mchf_llm.analysis.chain_sampling import Chain
from mchf_llm.api.sample import sample
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.inputs import InferenceInputs
from mchf_llm.data.records import as_text
from mchf_llm.evaluation.config import SampleConfig
from mchf_llm.report.console.text import format_completion, format_paragraph


def run_command(flags: Sequence[str]) -> None:
    inputs, args = parse_arguments("sample", [InferenceInputs, SampleConfig], flags)
    chains = sample(inputs.model_name_or_path, inputs.preference_model, inputs.prompts, args)
    if inputs.json:
        print("\n".join(map(_format_json, chains)))
    else:
        print("\n\n".join(_format_chain(chain, args.num_markov_steps * args.num_generations) for chain in chains))


def _format_json(chain: Chain) -> str:
    moves = [move._asdict() for move in chain.moves]
    return json.dumps({**chain._asdict(), "moves": moves, "text": chain.text, "bias": chain.bias})


def _format_chain(chain: Chain, pool_size: int) -> str:
    lines = [format_paragraph(as_text(chain.prompt)), format_paragraph(chain.start, "  start:   ")]
    for step, move in enumerate(chain.moves, start=1):
        lines.append(format_completion(move.text, move.finished, f"  {f'step {step}:':9}"))
        ess = f"ESS {move.ess:.1f} of {pool_size}"
        lines.append(f"{'':11}(log-odds {move.log_odds:+.2f} over the previous completion; {ess})")
    lines.append(
        f"  With {pool_size} candidates, the final distribution is within about {chain.bias:.2f} of the exact chain's."
    )
    return "\n".join(lines)
