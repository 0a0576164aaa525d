"""Save a W&B workspace for the runs of `--report_to wandb`. Requires `pip install wandb-workspaces`."""

import argparse

import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace

from mchf_llm.integrations.wandb import DEFAULT_PROJECT, STEP_AXIS, UPDATE_AXIS

STEP_PLOTS = {
    "Result": {
        "Win rate, with its 95% confidence interval": ["win_rate", "win_rate_low", "win_rate_high"],
        "KL from the reference model": ["kl"],
    },
    "Completions": {
        "Length in tokens": ["length", "reference_length"],
        "Repetition": ["repetition", "reference_repetition"],
        "Diversity": ["diversity", "reference_diversity"],
    },
    "Pool": {
        "Effective sample size": ["ess"],
        "Seminorm: the component of U that no reward explains": ["seminorm"],
        "KL from the policy to the step's target": ["step_kl"],
        "Seconds": ["seconds"],
    },
}


def build_dashboard(entity: str, project: str) -> Workspace:
    sections = {
        name: [
            panels.LinePlot(title=title, x=STEP_AXIS, y=[f"chain/{key}" for key in keys])
            for title, keys in plots.items()
        ]
        for name, plots in STEP_PLOTS.items()
    }
    sections["Result"].append(panels.LinePlot(title="Win rate against KL", x="chain/kl", y=["chain/win_rate"]))
    sections["Optimization"] = [
        panels.LinePlot(x=UPDATE_AXIS, y=[f"train/{key}"]) for key in ("loss", "grad_norm", "learning_rate")
    ]
    sections["Tables"] = [
        panels.WeavePanelSummaryTable(table_name=f"tables/{name}") for name in ("evaluation", "completions", "cycles")
    ]
    open_sections = [Section(name=name, panels=members, is_open=True) for name, members in sections.items()]
    return Workspace(entity=entity, project=project, name="mchf-llm", sections=open_sections)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity", help="Your W&B account or team.")
    parser.add_argument("--project", default=DEFAULT_PROJECT)
    print(build_dashboard(**vars(parser.parse_args())).save().url)
