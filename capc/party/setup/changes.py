"""How two files of one consortium differ, and what each difference means for the members and their people."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from capc.errors import InputError
from capc.growth import Growth, NoGrowth
from capc.net.consortium import Consortium, Member, Policy

_SWITCHES = {
    "scores": (
        "Queriers may get the noisy counts, at the same price: ε covers those as it does labels.",
        "Queriers get only labels.",
    ),
    "public_queries": (
        "A querier may choose to show its cases to the answerers, and nothing then protects those cases.",
        "The answerers never see a querier's cases.",
    ),
    "sums": (
        "Sums count against the same cap as votes. Each site still has to opt in.",
        "No site answers a sum any more.",
    ),
}
_CHOICES = {
    "pairwise": "No third party takes part in a vote.",
    "dealer": "The guardian can read the weights together with a querier, and the cases with an answerer.",
    "shared": "The answerers add the noise, so ε also holds if the guardian joins a querier.",
    "guardian": "There is less noise, but ε no longer holds if the guardian joins a querier.",
}
_UNSET = {"mechanisms": "all", "min_voters": "all"}


@dataclass(frozen=True)
class Change:
    what: str
    meaning: str
    weakens: bool = False
    """It lets more be learned of people, or asks for more trust."""

    def __str__(self) -> str:
        return f"{'weaker' if self.weakens else 'change'}: {self.what}. {self.meaning}"


def changes(old: Consortium, new: Consortium) -> list[Change]:
    if old.id != new.id:
        raise InputError(
            "these files are of two consortia: they have different ids. Paid rounds belong to the id, so "
            "change a file by the commands of `capc consortium`, and never create it anew"
        )
    found = list(_of_policy(old.policy, new.policy))
    for name in dict.fromkeys(member.name for member in (*old.members, *new.members)):
        found += _of_member(name, old.named(name), new.named(name))
    found += _of_schema(old, new)
    if not found and old.fingerprint != new.fingerprint:
        return [Change("the order of the members, or the list of earlier schemas", "No promise changes.")]
    return found


def _of_policy(old: Policy, new: Policy) -> Iterator[Change]:
    for name in Policy.model_fields:
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            before, after = (_shown(each, _UNSET.get(name, "none")) for each in (was, now))
            yield Change(f"{name} from {before} to {after}", *_meaning(name, was, now))


def _meaning(name: str, was: Any, now: Any) -> tuple[str, bool]:
    match name:
        case "epsilon" | "delta" if now > was:
            return (
                "More may be learned of every person, those already in the data too. What was spent counts "
                "towards the new cap. Tell whoever approved the old one."
            ), True
        case "epsilon" | "delta":
            return "Nothing is refunded. People who have lost more already are in no further round.", False
        case "sites_per_person" if now > was:
            return (
                "Rounds cost more. It counts for earlier rounds too, so the ε spent can rise at once, even "
                "past the cap."
            ), False
        case "sites_per_person":
            return f"Rounds cost less, and ε no longer holds for anyone known at more than {now}.", True
        case "mechanisms":
            return "Each is priced under the same cap.", False
        case "trusting" if added := [each for each in now if each not in was]:
            return f"Under {' and '.join(added)}, ε holds only if every querier follows the protocol.", True
        case "trusting":
            return "Fewer prices rest on an honest querier.", False
        case "min_voters":
            return "ε is the same. A round with fewer voters gives worse labels at the same price.", False
        case "protocol" | "noise":
            return _CHOICES[now], now in ("dealer", "guardian")
        case "colluders":
            return (
                f"Under shared noise, ε holds against {now} of the answerers. More take more noise.",
                now < was,
            )
    return _SWITCHES[name][not now], bool(now) and name == "public_queries"


def _of_member(name: str, old: Member | None, new: Member | None) -> Iterator[Change]:
    if new is None:
        yield Change(f"{name} leaves", "What was spent stays spent, and it keeps what it was given.")
        return
    if old is None or old.roles != new.roles:
        gained = set(new.roles) - set(old.roles if old else ())
        what = f"{name} {'is now' if old else 'joins as'} {' and '.join(new.roles)}"
        meanings = {
            "answerer": "Check that sites_per_person still covers the people whom it shares with others.",
            "querier": "Its rounds come out of the same cap as everyone's.",
            "guardian": "It must run `capc ledger recover` before it starts.",
        }
        said = [meanings[role] for role in new.roles if role in gained] or ["What was spent stays spent."]
        yield Change(what, " ".join(said + ["Its config must list the same roles."] * bool(old)))
    if old and old.certificate != new.certificate:
        yield Change(f"{name} has a new key", "Whoever holds it acts as that member, so confirm it by phone.")
    if old and old.address != new.address:
        what = f"the address of {name} from {old.address or 'none'} to {new.address or 'none'}"
        yield Change(what, "Its key still proves who it is. Its config must have the same address.")
    if (was := old.allowance if old else None) != new.allowance:
        what = f"the allowance of {name} from {_shown(was)} to {_shown(new.allowance)}"
        yield Change(what, "What it has spent counts towards it, and each person's cap stays as it is.")


def _of_schema(old: Consortium, new: Consortium) -> Iterator[Change]:
    if old.schema_fingerprint == new.schema_fingerprint:
        if not old.growths.keys() <= new.growths.keys():
            yield Change("earlier schemas are forgotten", "What was made under them is refused.")
    elif growth := new.growth_from(old.schema_fingerprint.hex()):
        yield from _of_growth(growth)
    elif old.growth_from(new.schema_fingerprint.hex()):
        meaning = "What was made since is refused. Check that this is not an old copy of the file."
        yield Change("the schema goes back to what it was before it grew", meaning)
    else:
        yield Change(
            f"the schema is replaced{_why_no_growth(old, new)}",
            "What was spent stays spent. Every answerer must run `capc train` again, and the labels files "
            "and shared models of the old schema no longer teach. Let queriers finish any interrupted job.",
        )


def _of_growth(growth: Growth) -> Iterator[Change]:
    for name in growth.new_features:
        meaning = "Old teachers give it no weight, and an export that lacks it reads as empty there."
        yield Change(f"the feature {name} is new", meaning)
    for name, added in growth.new_categories.items():
        yield Change(f"{name} gains {', '.join(added)}", "Old teachers take that for empty, as they did.")
    for name in growth.new_labels:
        meaning = "A site votes on it once it has trained again, and until then votes only in binary."
        yield Change(f"the label {name} is new", meaning)


def _why_no_growth(old: Consortium, new: Consortium) -> str:
    try:
        if old.agreed_schema and new.agreed_schema:
            Growth.between(old.agreed_schema, new.agreed_schema)
    except NoGrowth as error:
        return f", since {error.reasons[0]}"
    return ""


def _shown(value: Any, unset: str = "none") -> str:
    if isinstance(value, bool):
        return "allowed" if value else "no"
    if isinstance(value, tuple):
        value = ",".join(value) or None
    return unset if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
