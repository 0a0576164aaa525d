"""The `mchf diagnose` command."""

import json
from collections.abc import Sequence

from mchf_llm.api.diagnose import diagnose
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.inputs import InferenceInputs
from mchf_llm.evaluation.config import DiagnoseConfig
from mchf_llm.report.console.diagnosis import format_diagnosis


def run_command(flags: Sequence[str]) -> None:
    inputs, args = parse_arguments("diagnose", [InferenceInputs, DiagnoseConfig], flags)
    result = diagnose(inputs.model_name_or_path, inputs.preference_model, inputs.prompts, args)
    print(json.dumps(result) if inputs.json else format_diagnosis(result))
