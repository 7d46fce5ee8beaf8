"""A comparison as a paper's table."""

from collections.abc import Sequence

from metajax.core.metrics import MSE, decimals
from metajax.core.tabulate import latex_text
from metajax.runs.comparing import Compared
from metajax.runs.spec import Spec


def as_paper_table(entries: Sequence[Compared]) -> str:
    """A `tabular` that needs no package, with each method's name, its mean ± its spread, and the best in bold.

    The spread is over seeds if every method has several, and otherwise over episodes. The header says which.
    """
    first, trained = entries[0].score, [entry for entry in entries if entry.spec]
    meaning, over_seeds = first.meaning, all(len(entry.scores) > 1 for entry in trained)
    means = [entry.score.mean for entry in entries]
    unit, digits = (100, 2) if meaning.percent else (1, decimals(min(map(abs, means))))
    means = [round(unit * mean, digits) for mean in means]
    best = None if meaning.higher_is_better is None else (max if meaning.higher_is_better else min)(means)
    metric = "MSE" if first.metric == MSE.name else first.metric.replace("_", " ").capitalize()
    spread = "± s.d. over seeds" if over_seeds else "± 95% interval"
    lines = [_row("Method", "Seeds", latex_text(f"{metric}{' (%)' * meaning.percent} {spread}")), r"\hline"]
    for entry, mean in zip(entries, means, strict=True):
        deviation = entry.seed_deviation if over_seeds else entry.score.ci95
        figure = f"{mean:.{digits}f}" + ("" if deviation is None else rf" \pm {unit * deviation:.{digits}f}")
        name = (
            _name(entry.spec, [each.spec for each in trained if each.spec]) if entry.spec else entry.name.capitalize()
        )
        name += " (transductive)" * entry.score.transductive
        seeds = str(len(entry.scores)) if entry.spec else "--"
        lines.append(_row(latex_text(name), seeds, rf"$\mathbf{{{figure}}}$" if mean == best else f"${figure}$"))
    return "\n".join([r"\begin{tabular}{lcc}", r"\hline", *lines, r"\hline", r"\end{tabular}"])


def _name(spec: Spec, every: Sequence[Spec]) -> str:
    """The method, and the settings that tell this row from its others."""
    method = type(spec.method)
    own, rivals = spec.choices(), [other.choices() for other in every if type(other.method) is method]
    differing = [name for name in own if any(rival.get(name) != own[name] for rival in rivals)]
    # A title is not inherited, since a subclass is another method.
    title = vars(method).get("title", method.name)
    return ", ".join([title, *(f"{name.replace('_', ' ')} {own[name]}" for name in differing)])


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
