"""The result in plain words, at the operating point. `claims` decides what may be said."""

import math
from collections.abc import Iterable, Sequence

import polars as pl
from scipy.special import gammaincinv

from ...calibrators import Calibrator
from ...core.errors import InputError
from ..bootstrap import LEVELS
from ..estimates import Estimate
from ..methods import SAVED, Method
from ..metrics import percent
from ..results import Results
from .claims import BETTER, LEAST_RATIO, WORSE, Gap, changes_nothing, gain, gap, spread_gain
from .wording import difference, few_errors, format_threshold, listing, number

SPREAD = "the spread of false match rates"
ERROR_NAMES = {"fpr": "false matches", "fnr_at_fpr": "false rejects"}


def describe(result: Results) -> list[str]:
    """A headline, then paragraphs."""
    findings = {model: _of_model(result, model) for model in result.models}
    if len(findings) == 1:
        return findings[result.models[0]]
    headlines, paragraphs = zip(*(_upgrade(result, m) for m in result.models[1:]), strict=True)
    each = [f"{model}: {text}" for model, texts in findings.items() for text in texts]
    return [" ".join(dict.fromkeys(headlines)), *filter(None, paragraphs), *each]


def _of_model(result: Results, model: str) -> list[str]:
    baseline, *after = result.stages(model)
    headline, paragraphs = _bias(result, baseline)
    for lead in after:
        verdict, paragraph = _effect(result, lead)
        headline = f"{headline} {verdict}".strip()
        paragraphs += [paragraph, _accuracy(result, lead), _deployed(result, lead)]
        paragraphs.append(_others(result, lead))
    return [headline, *filter(None, [*paragraphs, *_failures(result, model)])]


def _compared(result: Results) -> list[str]:
    """The attributes that have two groups to compare at the operating point."""
    baseline, spread = result.methods[0], result.at_rate("fpr_aad")
    return [
        a for a in result.grouping.positions if not math.isnan(result[baseline, spread, a].value)
    ]


def _bias(result: Results, baseline: Method) -> tuple[str, list[str]]:
    rate = percent(result.fpr)
    if len(result.group_names) < 2:
        return "With no groups to compare, this shows accuracy and calibration, not fairness.", []
    if not _compared(result):
        pairs = f"{max(result.support.min_errors, 1) / result.fpr:,.0f}"
        advice = (
            f"At {rate}, a comparison needs two groups that share a fold and have about {pairs} "
            "impostor pairs each. A pair counts for a group only if both its faces are in it."
        )
        return "There are too few impostor pairs to compare the groups.", [advice]

    sentences = [_describe_threshold(result, baseline)]
    if _accepts_nothing(result, baseline):
        headline = f"No threshold on this model's score accepts any pair within an FPR of {rate}."
        return headline, sentences
    matches, misses = (_gaps(result, baseline, metric) for metric in ("fpr", "fnr_at_fpr"))
    for attribute, found in matches.items():
        sentences.append(f"It accepts {_range(result, found, 'impostor')}{_chance(found)}.")
        if attribute in misses and misses[attribute].matters:
            sentences.append(f"It rejects {_range(result, misses[attribute], 'genuine')}.")
    if not result.settings["resamples"]:
        headline = "No intervals were computed, so any difference below may be chance."
    elif unequal := [attribute for attribute, found in matches.items() if found.matters]:
        headline = "This model makes false matches more often in some groups than in others"
        headline += f"{_by(result, unequal, before=',')}."
    elif unequal := [attribute for attribute, found in misses.items() if found.matters]:
        headline = "This model makes false rejects more often in some groups"
        headline += f"{_by(result, unequal, before=',')}."
    elif any(found.beyond_chance for found in matches.values()):
        headline = "The groups' false match rates differ only slightly."
    else:
        headline = "No clear difference in false matches was found between the groups."
    return headline, [" ".join(sentences)]


def _describe_threshold(result: Results, baseline: Method) -> str:
    reached = result[baseline, result.at_rate("fpr")].value
    threshold, rate = result.threshold(baseline), percent(result.fpr)
    subject = "In each fold, one threshold on the model's own score"
    if not math.isnan(threshold):
        subject = f"One threshold on the model's own score ({format_threshold(threshold)})"
    if math.isnan(reached) or math.isclose(reached, 100 * result.fpr):
        return f"{subject} is set to accept {rate} of all impostor pairs."
    return f"{subject} accepts {number(reached)}% of all impostor pairs, for a target of {rate}."


def _accepts_nothing(result: Results, method: Method) -> bool:
    fpr, fnr = (result[method, result.at_rate(metric)].value for metric in ERROR_NAMES)
    return (fpr, fnr) == (0, 100)


def _describe_overall_fpr(result: Results, method: Method, reference: Method) -> str:
    """The overall FPR at which two methods are compared; both, if they differ as printed."""
    reached = [number(result[m, result.at_rate("fpr")].value) for m in (method, reference)]
    if set(reached) <= {number(100 * result.fpr), "n/a"}:
        return f"At {percent(result.fpr)} false matches overall"
    return f"At {' and '.join(f'{rate}%' for rate in dict.fromkeys(reached))} false matches overall"


def _effect(result: Results, lead: Method) -> tuple[str, str]:
    """The lead method's part of the headline, and the figures behind it."""
    if not (attributes := _compared(result)):
        return "", ""
    if changes_nothing(result, lead):
        same = f"With {lead.title}, every group has the errors that it had before."
        return f"{lead.title} changed nothing.", same
    baseline, sentences, costs = result.stages(lead.model)[0], [], []
    before, after = (_gaps(result, method, "fpr") for method in (baseline, lead))
    for attribute in filter(after.get, attributes):
        spread, found = result[lead, result.at_rate("fpr_aad"), attribute], after[attribute]
        sentences.append(
            f"With {lead.title}, false matches{_by(result, [attribute])} run from "
            f"{_percent(result, found.lowest)} to {_percent(result, found.highest)}, and a group's "
            f"average distance from their mean (FPR AAD) goes from "
            f"{number(spread.value - spread.difference)} to {number(spread.value)} points"
            f"{_change(spread)}."
        )
        if spread.change and not spread_gain(result, lead, attribute):
            sentences.append("That change is too small to matter, or does not hold as a ratio.")
        if Gap(*before[attribute][2:], *found[2:]).matters:
            costs = ["raises the highest rate"]
            sentences.append(
                f"Group {found.highest_name} now has a higher rate than any had before."
            )
    if gain(result, lead, result.at_rate("fnr_at_fpr")) == WORSE:
        costs.append("makes more false rejects")
    for direction, verb in ((WORSE, "rise"), (BETTER, "fall")):
        if groups := _groups_with(result, lead, "fnr_at_fpr", direction):
            sentences.append(f"False rejects {verb} in {groups}.")
    if not result.settings["resamples"]:
        return "", " ".join(sentences)
    gains = {attribute: spread_gain(result, lead, attribute) for attribute in attributes}
    verbs = _spread_words(result, gains)
    verbs = verbs or [f"makes no clear difference to {SPREAD}"]
    cost = f"; it {' and '.join(costs)}" if costs else ""
    return f"{lead.title} {' and '.join(verbs)}{cost}.", " ".join(sentences)


def _accuracy(result: Results, lead: Method) -> str:
    misses, rate = result[lead, result.at_rate("fnr_at_fpr")], percent(result.fpr)
    text = f"There are too few pairs to give the false rejects at {rate} FPR."
    if not math.isnan(misses.value):
        text = (
            f"{_describe_overall_fpr(result, lead, result.stages(lead.model)[0])}, "
            f"{lead.title} rejects {number(misses.value)}% of "
            f"genuine pairs and the model alone {number(misses.value - misses.difference)}%"
            f"{_change(misses)}."
        )
    if change := gain(result, lead, "log_loss"):
        quality = "better" if change == BETTER else "worse"
        text += f" By log loss, its probabilities are {quality} than one global map's."
    return text


def _deployed(result: Results, lead: Method) -> str:
    """What the method's own threshold does to people whom it has not seen."""
    matches = result.estimates(lead, result.at_rate("deployed_fpr"))
    misses, rate = result[lead, result.at_rate("deployed_fnr")], percent(result.fpr)
    saved = _describe_saved_threshold(result, lead)
    if math.isnan(matches[0].value + misses.value):
        return saved
    text = f"{saved} " * bool(saved) + (
        f"With its threshold for {rate} fixed beforehand, as in deployment, {lead.title} accepts "
        f"{_percent(result, matches[0])} of all impostor pairs and rejects "
        f"{_percent(result, misses)} of genuine pairs."
    )
    answers = [found.within(100 * result.fpr) for found in matches[1:]]
    if not any(answers) or not result.settings["resamples"]:
        return text
    over = [
        name for name, answer in zip(result.group_names, answers, strict=True) if answer == "no"
    ]
    text += f" Clearly within the rate: {answers.count('yes')} of {len(answers)} groups."
    return f"{text} Clearly over it: {listing(over) or 'none'}."


def _describe_saved_threshold(result: Results, method: Method) -> str:
    """A given calibrator's own threshold at the operating point, or why it has none."""
    calibrator, rate = method.estimator, percent(result.fpr)
    if method.family != SAVED or not isinstance(calibrator, Calibrator):
        return ""
    try:
        log_odds = calibrator.threshold(result.fpr, log_odds=True)
    except InputError as error:
        return f"{method.title} has no threshold of its own for {rate}: {error}"
    text = f"The threshold of {method.title} for {rate} is {format_threshold(log_odds)} in log-odds"
    try:
        return f"{text}, or {format_threshold(calibrator.threshold(result.fpr))} in probability."
    except InputError:  # float32 probabilities cannot resolve it
        return f"{text}."


def _others(result: Results, lead: Method) -> str:
    others = [method for method in result.methods_of(lead.model)[1:] if method is not lead]
    if not others or not result.settings["resamples"]:
        return ""
    sentences = []
    for method in others:
        gains = {
            attribute: spread_gain(result, method, attribute) for attribute in _compared(result)
        }
        verbs = _spread_words(result, gains) + _misses_words(result, method)
        otherwise = (
            "changed nothing" if changes_nothing(result, method) else "differs in no clear way"
        )
        sentences.append(f"{method.title} {' and '.join(verbs) or otherwise}.")
    return " ".join(sentences)


def _upgrade(result: Results, model: str) -> tuple[str, str]:
    """A later model against the first, each with its own threshold for the same overall rate."""
    first, baseline = result.models[0], result.stages(model)[0]
    misses = result.compare(baseline, result.at_rate("fnr_at_fpr"), models=True)
    if math.isnan(misses.value):
        return "There are too few pairs to compare the models.", ""
    text = (
        f"{_describe_overall_fpr(result, baseline, result.methods[0])}, "
        f"{model} rejects {number(misses.value)}% "
        f"of genuine pairs and {first} {number(misses.value - misses.difference)}%"
        f"{_change(misses)}."
    )
    if not result.settings["resamples"]:
        return "No intervals were computed, so any difference below may be chance.", text
    for metric, errors in ERROR_NAMES.items():
        for direction, verb in ((WORSE, "rise"), (BETTER, "fall")):
            if groups := _groups_with(result, baseline, metric, direction, models=True):
                text += f" {errors.capitalize()} {verb} in {groups}."
    gains = {a: spread_gain(result, baseline, a, models=True) for a in _compared(result)}
    verbs = _spread_words(result, gains)
    verbs = verbs or [f"makes no clear difference to {SPREAD}"] * bool(gains)
    verbs += _misses_words(result, baseline, models=True) or [
        "differs in no clear way in false rejects"
    ]
    harm = _describe_harm(result, baseline)
    return " ".join([f"Against {first}, {model} {' and '.join(verbs)}.", *harm]), text


def _describe_harm(result: Results, baseline: Method) -> Iterable[str]:
    """The groups in which a later model makes more errors. A trade-off names both errors."""
    gains = {
        name: tuple(
            gain(result, baseline, result.at_rate(metric), name, models=True)
            for metric in ERROR_NAMES
        )
        for name in result.group_names
    }
    if losers := [name for name, both in gains.items() if WORSE in both and BETTER not in both]:
        yield f"It is worse for {listing(losers, 5)}."
    for trade_off, errors in (
        ((WORSE, BETTER), "false matches rise and false rejects fall"),
        ((BETTER, WORSE), "false matches fall and false rejects rise"),
    ):
        if names := [name for name, both in gains.items() if both == trade_off]:
            yield f"For {listing(names, 5)}, {errors}."


def _failures(result: Results, model: str) -> Iterable[str]:
    rows = result.detections.filter(pl.col("model").fill_null("") == model)
    unit, first = rows.columns[1], rows.filter(pl.col("attribute").eq_missing(rows["attribute"][0]))
    lost = "No face could be found or read in" if unit == "photos" else "There is no score for"
    for kind, words, effect in (
        ("failed", lost, "No figure here counts those failures as errors."),
        ("ambiguous", "The main face is ambiguous in", "They are left out, as in fitting."),
        ("poor", "Too little of a face shows in", "They count in every figure."),
    ):
        if not (count := first[kind].sum()):
            continue
        text = f"{words} {count:,} of {first[unit].sum():,} {unit}"
        # A group is named if even its Poisson lower bound is well above everyone else's rate.
        for group in rows.drop_nulls("group").sort(f"{kind}_percent").reverse().to_dicts():
            rest = (count - group[kind]) / max(first[unit].sum() - group[unit], 1)
            lowest = gammaincinv(group[kind], LEVELS[0]) / group[unit]
            if lowest > LEAST_RATIO * rest and group[unit] < first[unit].sum():
                text += (
                    f", most often in group {group['group']} ({number(group[f'{kind}_percent'])}%)"
                )
                break
        yield f"{text}. {effect}"


def _gaps(result: Results, method: Method, metric: str) -> dict[str, Gap]:
    return {a: found for a in _compared(result) if (found := gap(result, method, metric, a))}


def _spread_words(result: Results, gains: dict[str, int]) -> list[str]:
    return [
        f"{verb} {SPREAD}{_by(result, attributes)}"
        for verb, direction in (("narrows", BETTER), ("widens", WORSE))
        if (attributes := [name for name, found in gains.items() if found == direction])
    ]


def _misses_words(result: Results, method: Method, models: bool = False) -> list[str]:
    change = gain(result, method, result.at_rate("fnr_at_fpr"), models=models)
    return [f"makes {'fewer' if change == BETTER else 'more'} false rejects"] if change else []


def _groups_with(
    result: Results, method: Method, metric: str, direction: int, models: bool = False
) -> str:
    """The groups in which a rate clearly moved this way, each with its change; "" for none."""
    column = result.at_rate(metric)
    groups = [
        f"{name} ({difference(result.compare(method, column, name, models=models))[0]} points)"
        for name in result.group_names
        if gain(result, method, column, name, models=models) == direction
    ]
    return f"group{'s' * (len(groups) > 1)} {listing(groups)}" if groups else ""


def _by(result: Results, attributes: Sequence[str], before: str = "") -> str:
    """Intersections are named only where no attribute alone would do."""
    given = [attribute for attribute in attributes if attribute in result.grouping.given]
    return f"{before} by {listing(given or attributes, 4)}" if result.grouping.given[1:] else ""


def _range(result: Results, found: Gap, kind: str) -> str:
    return (
        f"{_percent(result, found.highest)} of the {kind} pairs in group {found.highest_name} and "
        f"{_percent(result, found.lowest)} in group {found.lowest_name}"
    )


def _chance(found: Gap) -> str:
    if math.isnan(found.highest.low):
        return ""
    if found.matters:
        return ", a gap too wide to put down to chance"
    return ", a real but small gap" if found.beyond_chance else ", a gap that could be chance"


def _percent(result: Results, estimate: Estimate) -> str:
    handful = few_errors(estimate, result.support.min_errors)
    return f"{number(estimate.value)}%" + f" ({handful})" * bool(handful)


def _change(estimate: Estimate) -> str:
    change, ends = difference(estimate)
    if not ends:
        return ""
    doubt = "" if estimate.change else ", which includes no change"
    return f" (a change of {change}, 95% interval {ends}{doubt})"
