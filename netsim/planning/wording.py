"""The sentences of an answer."""

from collections.abc import Sequence

from netsim.planning.candidates import Candidate
from netsim.planning.figures import Plan, cost_of
from netsim.planning.printing import duration, ranged, some
from netsim.planning.question import Question
from netsim.planning.savers import Memories, room
from netsim.results.energy import Prices, money
from netsim.training.fitting import FITS_ONLY_LEAN
from netsim.units import counted, format_bytes, format_count, format_time


def asked(question: Question) -> str:
    verb = "Fine-tune" if question.fine_tuning else "Train"
    text = (
        f"{verb} {question.model.plain!r} on {format_count(question.tokens)} tokens, with "
        f"{repr(question.cluster).removeprefix('Cluster(')[:-1]}."
    )
    if churn := question.churn:
        stay, away = format_time(churn.stay), format_time(churn.away)
        text += f" A machine stays for {stay} and is away for {away}, on average."
    return text


def verdict(
    chosen: Candidate,
    ranked: Sequence[Plan],
    sooner: Sequence[Plan],
    alone: Plan | None,
    rented: Plan | None,
    prices: Prices,
) -> str:
    best, question = ranked[0], chosen.question
    machines = len(question.cluster.nodes)
    unknown = [plan for plan in sooner if plan.loss_penalty is None]
    if best.nodes == 1 < machines:
        lead = "Of the plans whose loss is known," if unknown else "Don't distribute:"
        how = f"{lead} one node alone is faster, and {best.machines[0]}"
    else:
        which = (
            f"{best.nodes:,} of the {machines:,}" if best.nodes < machines else f"all {machines:,}"
        )
        method = chosen.scheme.label
        how = f"Use {method} on {which} machines, which" if machines > 1 else f"With {method}, it"
    if best.days_to_match == float("inf"):
        sentences = [f"{how} takes {_span(best, False)}, and never reaches the data centre's loss."]
    else:
        sentences = [f"{how} is projected to reach the data centre's loss in {_span(best)}."]
    if best.days_to_match and best.days_to_match > 1.01 * best.days:
        sentences.append(
            f"The tokens themselves take {duration(best.days)}, and end "
            f"{best.loss_penalty:.1%} above that loss."
        )
    if chosen.scheme.sync and (ways := chosen.penalty.extrapolating):
        sentences.append(f"Its loss is an extrapolation: {ways[0]}.")
    if tied := sum(plan.tied for plan in ranked):
        sentences.append(
            f"netsim can't tell it from {counted(tied, 'other plan')}, whose ranges overlap."
        )
    if unknown:
        mildest = unknown[-1]
        why = "no law covers fine-tuning" if question.fine_tuning else "the law has no loss for it"
        sentences.append(
            f"{mildest.name} takes only {duration(mildest.days)}, but {why}: it wins if it needs "
            f"less than {best.days / mildest.days:.1f} times the tokens."
        )
    if alone is None and machines > 1:
        sentences.append("No machine holds the model alone.")
    elif alone and best.nodes > 1:
        doubt = ", which netsim can't tell from it" if alone.tied else ""
        days = alone.days_to_match or alone.days
        sentences.append(f"One node alone takes {duration(days)}{doubt}.")
    if rented is not None:
        sentences.append(
            f"Renting takes {duration(rented.days)} and {money(rented.cost, prices)}, against "
            f"{money(best.cost, prices)} here."
        )
    return "\n".join(
        " ".join(" ".join(part).split()) for part in (sentences[:1], sentences[1:]) if part
    )


def outside_law(best: Candidate) -> tuple[str, ...]:
    question, layout = best.question, best.scheme.layout
    shape = question.model.plain.architecture
    ways = {
        "the papers train from scratch, and say nothing of fine-tuning": (
            question.fine_tuning and best.scheme.sync
        ),
        "the papers train dense transformers, which this may not be": (
            not question.fine_tuning and (shape is None or shape.experts > 0)
        ),
        "the measured replicas had equal batches": best.scheme.sync and not layout.even,
        "the measured replicas never left": best.scheme.sync and question.churn,
        "keeping fewer bits is taken to cost no loss, as its authors report": layout.lossy,
    }
    return (*best.penalty.extrapolating, *(way for way, holds in ways.items() if holds))


def dropped(best: Candidate, memories: Memories) -> tuple[str, ...]:
    question, used = best.question, set(best.scheme.grouping.nodes)
    needs, smallest = memories.least(1, False, None), room(question.cluster.devices)
    lines = []
    if needs > smallest:
        lines.append(
            f"The whole model on each GPU, in full precision and with nothing offloaded: that "
            f"needs {format_bytes(needs)} of memory, and the smallest has {format_bytes(smallest)}."
        )
    unused = [each.name for node, each in enumerate(question.group.machines) if node not in used]
    if unused and len(used) > 1:
        lines.append(f"Not used: {some(unused, 8)}. No plan with them reached the loss sooner.")
    lines.append("Methods for which the published law has no rows, such as quorums and PowerSGD.")
    return tuple(lines)


def assumptions(
    best: Candidate, memories: Memories, prices: Prices, rent: float
) -> tuple[str, ...]:
    question, layout = best.question, best.scheme.layout
    power, price = cost_of(best, prices).assumptions
    checked = f"{best.simulated:,} of the best plan's {best.steps:,} steps were simulated on shapes"
    if best.simulated == best.steps:
        checked = f"All of the best plan's {best.steps:,} steps were simulated on shapes"
    elif not best.simulated:
        checked = (
            "The best plan is estimated from its passes and its transfers, and was not simulated"
        )
    lines = [
        f"Nothing is trained. {checked}. Checkpoints take no time.",
        "The data centre's loss is that of data parallelism on these tokens"
        + (", with this batch." if len(question.batches) == 1 else ", at its best batch.")
        + " Every plan's rates are taken to be tuned, and none is credited with a better loss.",
        f"Weights travel as {str(question.model.plain.dtype).removeprefix('torch.')}. A sync's own "
        "state stays in the host's memory. Traffic is payload, sent and received. Traffic, energy "
        "and cost are for the tokens that were asked for.",
        f"{power.removeprefix('Assumed: ')} {price} A rented H100 costs {money(rent, prices)} an "
        "hour, with its electricity.",
        *question.group.assumptions,
        *best.notes,
    ]
    if not layout.staged:
        stage = layout.algorithm.settings.get("stage", 0)
        if on_host := memories.offloaded(layout.recipe, layout.width, stage):
            lines.append(f"Each host has {format_bytes(on_host)} free for each of its GPUs.")
        if memories.footprint(layout.recipe, layout.width, stage).total > room(
            best.scheme.cluster.devices
        ):
            lines.append(FITS_ONLY_LEAN)
    if question.churn:
        lines.append("Machines leave independently of each other, and only while they train.")
    return tuple(dict.fromkeys(lines))


def nothing_fits(question: Question, memories: Memories, enough: int | None) -> str:
    cluster, model = question.cluster, question.model
    footprint = memories.footprint(model.recipe, 1, 0)
    mend = (
        f"{enough:,} such nodes would hold it"
        if enough
        else "no number of such nodes would; use larger GPUs"
    )
    largest = max(room([node.device]) for node in cluster.nodes)
    return (
        f"{model.plain!r} does not fit {counted(len(cluster.nodes), 'node')} with "
        f"{format_bytes(largest)} a GPU, however it is split or offloaded: "
        f"its weights, gradients and optimizer alone take "
        f"{format_bytes(footprint.least - footprint.activations)}; {mend}."
    )


def _span(plan: Plan, to_match: bool = True) -> str:
    matching = plan.days_to_match, plan.match_low, plan.match_high
    figures = matching if to_match else (plan.days, plan.days_low, plan.days_high)
    return ranged(*figures).replace("\n", " ")
