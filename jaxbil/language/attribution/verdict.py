"""What an attribution found, in sentences that a person would say, and what should make them doubt it."""

import math

import numpy as np
import pandas as pd

from jaxbil.language.attribution.record import AttributionRecord, names_of
from jaxbil.language.attribution.units import ANSWER, EMBEDDING, HEAD, KINDS, NEURON
from jaxbil.language.intervals import ratio_of_sums
from jaxbil.report.page import percent

HEADLINE_UNITS = 30  # at most

_TINY_IN_LOGITS = 0.2
_TINY_BESIDE_THE_SLOTS = 0.1
_LITTLE_LEFT = 0.2
_MOST_OF_IT = 2 / 3
_WORTH_NAMING = 0.1
_MUCH_OF_A_SLOT = 0.4
_UNLIKELY = 1e-3  # for the answer's tokens together, on their best prompt
_LONGEST_WORD = 40

# Each completes "It ...". {0} and {1} are the slots.
HOW = {
    "product": "multiplies the two slots, with one in its gate and the other in its up projection",
    "threshold": "is a threshold on a sum of the two slots",
    "norm": "gets the interaction from its norm, which rescales the prompts unequally",
    "attends by first": "attends by {0} and reads {1}",
    "attends by second": "attends by {1} and reads {0}",
    "match": "attends where a query from one slot matches a key from the other",
    "softmax": "adds the two slots in its scores, where the softmax makes them compete",
    "score product": "multiplies two scores, which between them read both slots",
    "memory": "combines the two slots in what its memory keeps and recalls",
    "convolution": "combines the two slots in its values, which a convolution takes from neighbouring tokens",
    "output gate": "has a gate on its output that opens with a slot",
    "attention": "moves its attention with the slot",
    "value": "reads the slot from where it attends",
    "gate": "takes the slot in through its gate",
    "up": "takes the slot in through its up projection",
    "unclear": "has no gradient on the templates that were sampled",
}


def tidied(text: str) -> str:
    """A word or a column's tokens, without their spaces."""
    return "|".join(" ".join(word.split()) or word for word in text.replace("\n", "↵").split("|"))


def quoted(text: str) -> str:
    text = tidied(text)
    return f"“{text if len(text) <= _LONGEST_WORD else text[: _LONGEST_WORD - 1] + '…'}”"


def slot_name(record: AttributionRecord, slot: int) -> str:
    return (
        ("the first slot", "the second slot")[slot] if _has_like_slots(record) else quoted("|".join(record.words(slot)))
    )


def _has_like_slots(record: AttributionRecord) -> bool:
    """Whether their words would not tell them apart."""
    return record.slots == 2 and not set(record.words(0)).isdisjoint(record.words(1))


def signed(record: AttributionRecord, value: float) -> str:
    """An answer or an effect, to two decimals, or more if all the answers are small."""
    largest = np.abs(record.answers).max() or 1
    return f"{value:+.{np.clip(2 - math.floor(math.log10(largest)), 2, 12)}f}"


def how_it_works(record: AttributionRecord, mechanism: str) -> str:
    return HOW[mechanism].format(*(slot_name(record, slot) for slot in range(record.slots)))


def opening(record: AttributionRecord) -> list[str]:
    if not record.has_effect:
        return [_effect(record)]
    where = _creators(record) if record.slots == 2 else _carriers(record)
    return [_effect(record), where, *([] if record.check is None else [_checked(record, record.check)])]


def _effect(record: AttributionRecord) -> str:
    effects = record.prompts["effect"].to_numpy()
    answers = [signed(record, answer) for answer in record.answers[:, 0]]
    effect = signed(record, effects[0])
    slot, place = ("the first from ", " in the second slot") if _has_like_slots(record) else ("", "")
    change = "changing {}{} to {} takes the answer from {} to {}".format(slot, *map(quoted, record.words(0)), *answers)
    if record.slots == 1:
        first = f"{change}. That difference, {effect}, is the effect."
    else:
        one, other = map(quoted, record.words(1))
        first = (
            f"with {one}{place}, {change}. With {other}, it takes it from {answers[2]} to {answers[3]}. The difference "
            f"of those two changes, {effect}, is the effect: what the model makes of the slots together."
        )
    if len(effects) == 1:
        return first[0].upper() + first[1:]
    mean, low, high = ratio_of_sums(effects, np.ones(len(effects)))
    interval = "" if np.isnan(low) else f" ({signed(record, low)} to {signed(record, high)})"
    return (
        f"In the first template, {first} Its mean over {len(effects):,} templates is {signed(record, mean)}{interval}."
    )


def _creators(record: AttributionRecord) -> str:
    by_kind = record.units.groupby("kind")["share"].sum()
    sentences = [f"Neurons create {percent(by_kind[NEURON])} of it, and heads {percent(by_kind[HEAD])}."]
    others = {
        "The norms that stand on their own create {}, by rescaling the prompts unequally.": by_kind.drop(
            [*KINDS, EMBEDDING, ANSWER], errors="ignore"
        ).sum(),
        "The embedding has {} already, since both slots bear on one token or position.": by_kind.get(EMBEDDING, 0),
        "Turning the logits into the answer creates {}, which is no work of the layers.": by_kind.get(ANSWER, 0),
    }
    sentences += [text.format(percent(share)) for text, share in others.items() if abs(share) >= _WORTH_NAMING]
    leader = record.heads_and_neurons.iloc[:1]
    [name], [share] = names_of(leader), leader["share"]
    how = "" if record.leaders is None else f" It {how_it_works(record, record.leaders.units['how'][0])}."
    [largest] = names_of(record.units.head(1))
    title = "The leading unit" if largest == name else f"After the {largest}, the leading head or neuron"
    leading = f"{title} is {name}, with {percent(share)}.{how}"
    return " ".join([*sentences, *_place(record), leading, *_bringers(record)])


def _bringers(record: AttributionRecord) -> list[str]:
    """For each slot, a unit that brings the leading ones much of it. Each of them counts by its share."""
    if record.leaders is None:
        return []
    units = record.heads_and_neurons.head(len(record.leaders.units))
    weights = pd.Series(np.abs(units["share"].to_numpy()) / units["share"].abs().sum(), names_of(units))
    sources = record.leaders.sources
    parts = (
        (sources["part"].clip(-1, 1) * sources["unit"].map(weights)).groupby([sources["slot"], sources["source"]]).sum()
    )
    found = []
    for slot, its_own in parts.groupby("slot"):
        if its_own.max() >= _MUCH_OF_A_SLOT:
            source = its_own.idxmax()[1].replace(EMBEDDING, "the embedding").capitalize()
            found.append(f"{source} brings the leading units {percent(its_own.max())} of {slot_name(record, slot)}.")
    return found


def _place(record: AttributionRecord) -> list[str]:
    """The fewest layers in a row that create most of the effect, and the token on which they create most."""
    cells = record.positions[record.positions["kind"].isin(KINDS)]
    sums = np.r_[0, cells.groupby("layer")["share"].sum().cumsum()]
    spans = [(end - start, sums[start] - sums[end], start, end) for end in range(len(sums)) for start in range(end)]
    if not (enough := [span for span in spans if -span[1] >= _MOST_OF_IT]):
        return []
    count, _, start, end = min(enough)
    layers = f"layer {start}" if count == 1 else f"layers {start} to {end - 1}"
    by_token = cells[cells["layer"].between(start, end - 1)].groupby(["position", "token"])["share"].sum()
    token = by_token.idxmax()[1]
    token = token if record.has_roles else quoted(token)
    return [f"The heads and neurons of {layers} create {percent(sums[end] - sums[start])}, most of all at {token}."]


def _carriers(record: AttributionRecord) -> str:
    top = record.units.head(3)
    listed = [f"{name} moves {percent(share)}" for name, share in zip(names_of(top), top["share"], strict=True)]
    way = "Patched alone" if top["patched"].notna().all() else "By the gradient's estimate"
    against = " A negative share works against the effect." if (top["share"] < 0).any() else ""
    return f"{way}, {listed[0]} of it, {', and '.join(listed[1:])}.{against}"


def headline(check: pd.DataFrame) -> pd.DataFrame:
    """The check's rows for one number of units, by their ranking: the fewest that remove most of the effect."""
    few = check[(check["ranking"] == "share") & (check["units"] <= HEADLINE_UNITS)]
    count = min(few["units"][few["left"] <= _LITTLE_LEFT], default=few["units"].max())
    return check[check["units"] == count].set_index("ranking")


def _checked(record: AttributionRecord, check: pd.DataFrame) -> str:
    rows = headline(check)
    ours = rows.loc["share"]
    if np.isnan(ours["left"]):
        return "The held-out templates have no effect, so nothing can be checked on them."
    interval = "" if np.isnan(ours["low"]) else f" ({percent(ours['low'])} to {percent(ours['high'])})"
    verb = "Without" if record.slots == 2 else "After patching"
    units = "the leading unit" if ours["units"] == 1 else f"the {ours['units']:.0f} leading units"
    overshoot = " Less than nothing means that they overshoot." if ours["left"] < -_WORTH_NAMING else ""
    where = (
        f"That is on {record.held_out:,} held-out template{'s' * (record.held_out > 1)}."
        if record.held_out
        else "That is checked on its own prompts, since none are held out."
    )
    return (
        f"{verb} {units}, of {len(record.heads_and_neurons):,}, the real model keeps {percent(ours['left'])}{interval} "
        f"of the effect, against {percent(rows.loc['random', 'left'])} for as many random ones.{overshoot} {where}"
    )


def warnings(record: AttributionRecord) -> list[str]:
    found = [_unlikely_answer(record), _small_effect(record), _opposite_effects(record)]
    if record.has_effect:
        found += [_weak_held_out(record), _cancelling(record), _inexact(record)]
    return [warning for warning in found if warning]


def _unlikely_answer(record: AttributionRecord) -> str | None:
    if not (best := record.example["answer_probability"].max()) < _UNLIKELY:
        return None
    chat = " In a chat, begin the model's reply with --reply, or pass --no-chat." * bool(record.example["is_chat"][0])
    return (
        f"The model hardly ever says the answer's tokens here: their probability is at most {best:.1g}, and it would "
        f"rather say {record.example['next_token'][0]!r}. Check their spelling, with any leading space.{chat}"
    )


def _small_effect(record: AttributionRecord) -> str | None:
    cause = "The slots do not interact here" if record.slots == 2 else "The slot does not move the answer"
    if not record.has_effect:
        return (
            f"{cause}: the effect cannot be told from rounding. It is too small to divide by, so there are no shares."
        )
    is_chosen = ~record.prompts["held_out"].to_numpy()
    effect = abs(record.prompts["effect"][is_chosen].mean())
    spread = np.ptp(record.answers[:, is_chosen], axis=0).mean()
    is_in_logits = record.example["answer_probability"].notna().all()
    if effect >= _TINY_BESIDE_THE_SLOTS * spread and (effect >= _TINY_IN_LOGITS or not is_in_logits):
        return None
    return (
        f"The effect is tiny: {effect:.2g}, where the answers span {spread:.2g}. Shares of so little say little about "
        "the model, however large they look."
        + " To see what carries one slot, write the other as a plain word."
        * (record.slots == 2)
    )


def _weak_held_out(record: AttributionRecord) -> str | None:
    means = record.prompts.groupby("held_out")["effect"].mean()
    if not record.held_out or means[True] / means[False] >= _TINY_BESIDE_THE_SLOTS:
        return None
    return (
        f"The held-out templates' effect is {signed(record, means[True])}, against {signed(record, means[False])} for "
        "the others, so the check says little."
    )


def _opposite_effects(record: AttributionRecord) -> str | None:
    effects = record.prompts["effect"]
    if effects.abs().sum() <= 2 * abs(effects.sum()) or not effects.abs().max() > 1e-3 * np.abs(record.answers).max():
        return None
    return (
        f"The templates disagree: the effect is positive in {(effects > 0).sum():,} and negative in "
        f"{(effects < 0).sum():,}, and it largely cancels. Write each slot's words, and each answer's, in one order."
    )


def _cancelling(record: AttributionRecord) -> str | None:
    top = record.units.head(HEADLINE_UNITS)
    rise, fall = top["share"].clip(lower=0).sum(), top["share"].clip(upper=0).sum()
    if min(rise, -fall) < 1:
        return None
    names, shares = names_of(top), top["share"].to_numpy()
    extremes = " and ".join(f"{names[at]} has {percent(shares[at])}" for at in (shares.argmax(), shares.argmin()))
    return (
        f"Large shares cancel. Of the {len(top)} largest, some add up to {percent(rise)} of the effect and the "
        f"others to {percent(fall)}: {extremes}. So each says less than its size suggests."
    )


def gradients_errors(units: pd.DataFrame) -> pd.Series:
    """With one slot, by how much the estimate misses the patched share. NaN where it is near."""
    errors = (units["estimate"] - units["patched"]).abs()
    return errors.where(errors > units["patched"].abs() / 3)


def _inexact(record: AttributionRecord) -> str | None:
    if record.slots == 2:
        total = record.units["share"].sum()
        if abs(total - 1) < 0.01:
            return None
        return f"The shares sum to {total:.3f} and not to 1, since the integral did not settle. They are that rough."
    errors = gradients_errors(record.units)
    if not errors.max() > _WORTH_NAMING:
        return None
    worst = record.units.loc[[errors.idxmax()]]
    return (
        f"The gradient is a rough guide here: for {names_of(worst)[0]} it gives {percent(worst['estimate'].item())}, "
        f"and patching {percent(worst['patched'].item())}. Units that were not patched may be misplaced, and "
        "--leading patches more."
    )
