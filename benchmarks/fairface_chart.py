"""Both errors by group on FairFace's test split: `python -m benchmarks.fairface_chart OUTPUT.png`.

It compares the cosine with the starter's recipe, each at its threshold for an overall FPR of 0.1%.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from .fairface import MODELS, ROUTES, Protocol, add_data_arguments, compute_tails

FPR = 1e-3
SERIES = {"cosine": ("Cosine", "#8a9099"), "starter": ("CohortCal", "#0072b2")}


def measure_errors(protocol: Protocol, route: str) -> dict[str, tuple[float, float]]:
    """The FPR and FNR of each race and age group, in percent."""
    cal = ROUTES[route](protocol, 0)
    overall, (races, ages) = compute_tails(cal, protocol.fairface_test, (("race",), ("age_group",)))
    threshold = overall.find_threshold(FPR)
    tails = {name.replace("_", " or "): tail for name, tail in races.items()}
    tails |= {f"Age {name}": tail for name, tail in ages.items()}
    return {
        name: (100 * tail.compute_fpr(threshold), 100 * (tail.genuine < threshold).numpy().mean())
        for name, tail in tails.items()
    }


def draw_chart(errors: dict[str, dict[str, tuple[float, float]]]) -> Figure:
    figure = Figure((7.5, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for column, (axes, title) in enumerate(zip(panels, ("matches", "rejects"), strict=True)):
        for index, (route, groups) in enumerate(errors.items()):
            label, color = SERIES[route]
            positions = np.arange(len(groups)) + 0.4 * index - 0.2
            values = [rates[column] for rates in groups.values()]
            bars = axes.barh(positions, values, 0.38, color=color, label=label)
            axes.bar_label(bars, fmt="%.2f" if column == 0 else "%.1f", fontsize=7, padding=2)
        axes.set_yticks(range(len(groups)), list(groups))
        axes.set_xlabel(f"False {title} (%)")
        axes.margins(x=0.12, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="upper right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", choices=MODELS, default="SFace")
    add_data_arguments(parser)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    protocol = Protocol(MODELS[args.model], args.fairface, args.lfw, args.weights, args.cache)
    errors = {route: measure_errors(protocol, route) for route in SERIES}
    rows = [[name, *before, *errors["starter"][name]] for name, before in errors["cosine"].items()]
    print(tabulate(rows, ["Group", "FPR before", "FNR before", "FPR", "FNR"], floatfmt=".3f"))
    draw_chart(errors).savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
