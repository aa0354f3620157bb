"""The values of options, from the text that users type."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxfit.cli.fits import Choice
from jaxfit.fitting.model.expression import Expression
from jaxfit.noise import AR1, Noise, Proportional

NOISES = "proportional, proportional:POWER, proportional:auto, ar1 and binomial:TRIALS"

Texts = list[str] | None


def items(texts: Texts) -> list[str]:
    """Those of all the repeats of an option. A comma inside a call does not part them."""
    parts = re.split(r",(?![^=]*\))", ",".join(texts)) if texts else []
    return [part.strip() for part in parts]


def by_name(
    option: str, texts: Texts, parse: Callable[[str], Any], form: str, names: Collection[str]
) -> dict[str, Any]:
    values = {}
    for text in items(texts):
        name, _, value = map(str.strip, text.partition("="))
        try:
            values[name] = parse(value)
        except ValueError:
            raise ValueError(f"cannot read {text!r} in {option}: write {form}") from None
    return known(option, values, names)


def known(option: str, values: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    for name in values:
        if name not in names:
            raise ValueError(f"{option} names {name!r}, but the model has {', '.join(names)}")
    return values


def formulas(option: str, texts: Texts, form: str) -> dict[str, str]:
    pairs = [re.fullmatch(r"(\w+)\s*=(.+)", text) or text for text in items(texts)]
    for text in pairs:
        if isinstance(text, str):
            raise ValueError(f"cannot read {text!r} in {option}: write {form}")
    return {pair[1]: pair[2].strip() for pair in pairs}


def derived(texts: Texts, names: Collection[str]) -> dict[str, str]:
    """Formulas by name. One with no name is called by its text."""
    found = {}
    for text in itertools.chain.from_iterable(items([given]) for given in texts or ()):
        name, _, formula = map(str.strip, text.rpartition("="))
        known("--derived", dict.fromkeys(Expression(formula).names), names)
        if (name or formula) in names:
            raise ValueError(f"--derived gives {name or formula}, which is a parameter: rename it")
        found[name or formula] = formula
    return found


def parameter_names(choices: list[Choice], ties: Mapping[str, str]) -> list[str]:
    """Whatever an option may call a parameter: a tie can bring in new ones."""
    groups = [*(choice.names for choice in choices), *(Expression(t).names for t in ties.values())]
    return list(dict.fromkeys(name for group in groups for name in group))


def for_model(choice: Choice, given: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The parts of the `given` arguments of `fit` that name this model's parameters."""
    ties = {name: text for name, text in given["tied"].items() if name in choice.names}
    names = parameter_names([choice], ties)
    own = {key: {n: v for n, v in named.items() if n in names} for key, named in given.items()}
    shared = list(own.pop("shared"))
    return own | {"tied": ties} | ({"shared": shared} if shared else {})


def noise(text: str | None) -> tuple[Noise | None, str | None]:
    """The noise model, or for a binomial one what gives its trials: a column or a number."""
    name, _, detail = map(str.strip, (text or "").partition(":"))
    match name.lower(), detail:
        case "", "":
            return None, None
        case "ar1", "":
            return AR1(), None
        case "binomial", trials if trials:
            return None, trials
        case "proportional", power if power in ("", "auto") or is_number(power):
            return Proportional(None if power == "auto" else float(power or 1)), None
    raise ValueError(f"--noise takes {NOISES}, not {text!r}. For counts, give --loss poisson")


def limits(text: str) -> tuple[float | None, float | None]:
    low, high = (float(side) if side.strip() else None for side in text.split(":"))
    return low, high


def lines(option: str, texts: Texts) -> list[range]:
    spans = []
    for text in items(texts):
        ends = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", text)
        if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise ValueError(f"cannot read {text!r} in {option}: give lines from 1, as in 2,7-9")
        spans.append(span)
    return spans


def separator(text: str | None) -> str | None:
    sep = {"tab": "\t", r"\t": "\t", "space": " "}.get(text or "", text)
    if sep and (len(sep.encode()) > 1 or sep in '"\r\n'):
        raise ValueError(f"--sep must be one ASCII character, tab or space, not {sep!r}")
    return sep


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text.strip()))
