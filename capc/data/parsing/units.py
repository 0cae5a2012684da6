"""Conversions between the units that hospitals use. A molar unit depends on the substance, told by name."""

import re
from dataclasses import dataclass
from functools import lru_cache

# Each unit's (factor, offset) to the first unit of its family.
Family = dict[str, tuple[float, float]]


def _family(*units: tuple[str, float]) -> Family:
    return {unit: (factor, 0.0) for unit, factor in units}


_MASS_PER_VOLUME = _family(("mg/dL", 1), ("g/L", 100), ("g/dL", 1000), ("mg/L", 0.1))
_WEIGHT = _family(("kg", 1), ("lb", 0.45359237), ("g", 0.001))
_LENGTH = _family(("cm", 1), ("in", 2.54), ("m", 100), ("mm", 0.1), ("ft", 30.48))
_PRESSURE = _family(("mmHg", 1), ("kPa", 7.50062))
_TEMPERATURE: Family = {"°C": (1, 0), "°F": (5 / 9, -160 / 9)}
_TIME = _family(("years", 1), ("months", 1 / 12), ("weeks", 7 / 365.25), ("days", 1 / 365.25))
TIMES = tuple(_TIME)
_GENERAL = (
    _MASS_PER_VOLUME,
    _WEIGHT,
    _LENGTH,
    _PRESSURE,
    _TEMPERATURE,
    _TIME,
    _family(("mmol/L", 1), ("µmol/L", 0.001)),
    _family(("U/L", 1), ("µkat/L", 60)),
    _family(("%", 1), ("fraction", 100)),
)


def _substance(grams_per_mole: float) -> Family:
    return (
        _family(("mg/dL", 1), ("mmol/L", grams_per_mole / 10), ("µmol/L", grams_per_mole / 1e4))
        | _MASS_PER_VOLUME
    )


# The first pattern that matches a word of the feature's name decides.
_BY_NAME: dict[str, Family] = {
    r"(hb)?a1c|glyc(oh|ated).*": {"%": (1, 0), "mmol/mol": (0.09148, 2.152)},
    r"glu|glucose|fpg": _substance(180.16),
    r"trig.*|tg": _substance(885.7),
    r"chol|cholesterol|hdl|ldl": _substance(386.65),
    r"creat|creatinine": _substance(113.12),
    r"uric|urate": _substance(168.11),
    r"bili|bilirubin": _substance(584.66),
    r"bun|nitrogen": _substance(28.014),
    r"calcium": _substance(40.078),
    r"ha?emoglobin|hgb": _substance(16_114),
    r"sodium|potassium|chloride|bicarbonate": _family(("mmol/L", 1), ("mEq/L", 1)),
    r"weight": _WEIGHT,
    r"height|waist|length|circumference": _LENGTH,
    r"temp|temperature": _TEMPERATURE,
    r"systolic|diastolic|sbp|dbp|bp|pressure": _PRESSURE,
    r"age": _TIME,
}
_ALIASES = {
    "lbs": "lb",
    "pounds": "lb",
    "inch": "in",
    "inches": "in",
    "pct": "%",
    "percent": "%",
    "iu/l": "u/l",
}
_ALIASES |= {"celsius": "c", "fahrenheit": "f", "degc": "c", "degf": "f", "year": "years"}
_ALIASES |= {"usd": "$", "eur": "€", "gbp": "£", "/min": "bpm", "1/min": "bpm", "beats/min": "bpm"}
_ALIASES |= {"y": "years", "yr": "years", "yrs": "years", "mm/hr": "mm/h"}
_ALIASES |= {"ng/ml": "ug/l", "pg/ml": "ng/l", "ug/ml": "mg/l", "mg/ml": "g/l", "mcg/l": "ug/l"}
_TOO_SHORT_FOR_A_SUFFIX = {"c", "f", "g", "m", "in"}


@dataclass(frozen=True)
class Conversion:
    factor: float = 1.0
    offset: float = 0.0


@lru_cache(1024)
def _key(unit: str) -> str:
    key = re.sub(r"[\s°^\[\]]", "", unit.casefold()).replace("μ", "u").replace("²", "2")
    return _ALIASES.get(key, key)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+|%", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).casefold())


def _named_family(name: str) -> Family:
    words = _words(name)
    return next((f for p, f in _BY_NAME.items() if any(re.fullmatch(p, word) for word in words)), {})


def conversions(name: str, to: str) -> dict[str, Conversion]:
    """From each unit in which the feature `name` could be written, to the unit `to`."""
    for family in (_named_family(name), *_GENERAL):
        for unit, (size, zero) in family.items():
            if _key(unit) == _key(to):
                return {u: Conversion(f / size, (o - zero) / size) for u, (f, o) in family.items()}
    return {to: Conversion()}


def conversion(name: str, unit: str, to: str) -> Conversion | None:
    return next((each for u, each in conversions(name, to).items() if _key(u) == _key(unit)), None)


def days_in(unit: str) -> float:
    """Of one of TIMES."""
    return round(_TIME[unit][0] / _TIME["days"][0], 9)


def is_age(name: str) -> bool:
    return "age" in _words(name)


def plausible_units(name: str) -> list[str]:
    """The units of what the name says is measured."""
    return list(_named_family(name))


def unit_in_name(name: str) -> str | None:
    """The unit that ends a name, as in weight_kg, glucose_mg_dl or "Glucose (mmol/L)"."""
    words = _words(name)
    endings = {_key(mark.join(words[-n:])) for n in (1, 2) if len(words) > n for mark in ("/", "")}
    endings -= {"years"} if words[-1:] == ["y"] else set()  # pandas' suffix for a merged column
    endings.discard("ul")  # microlitres, as in wbc_1000_ul, and not U/L
    named = list(_named_family(name))
    general = [u for family in _GENERAL for u in family if _key(u) not in _TOO_SHORT_FOR_A_SUFFIX]
    found = [u for u in named + general if endings & {_key(u), _key(u).replace("/", "")}]
    return max(found, key=len, default=None)
