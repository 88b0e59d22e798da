"""astropy and pint units: which one an argument has, and conversion to the one that it needs."""

import re
import sys
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal

import numpy as np

from jaxlik.inputs.containers import get_class
from jaxlik.status import InputError

_FIXED_NOISE_LABEL = re.compile(r"fixed\['(?:.*\.)?(\w+)'\]")
# Settings of models that are positions in x, and those that are distances in it.
_POSITIONS_IN_X = ("centers", "knots", "toward")
_DISTANCES_IN_X = ("width",)


@dataclass(frozen=True)
class Unit:
    """`scale` times the unit that `library` parses from `text`.

    With a `difference_power`, it is the unit of a difference of two such values, to that power: a
    difference of temperatures has no offset, and one of AB magnitudes has no zero point.
    """

    library: Literal["astropy", "pint"]
    text: str
    scale: float = 1.0
    symbol: str = field(default="", compare=False)
    difference_power: float | None = None
    native: Any = field(default=None, compare=False, repr=False)  # the library's own object

    def __getstate__(self) -> dict[str, Any]:
        # pint unpickles a unit into its default registry, which lacks the user's definitions.
        return vars(self) | ({"native": None} if self.library == "pint" else {})

    def __str__(self) -> str:
        symbol = self.symbol or "dimensionless"
        power = self.difference_power
        return symbol if power in (None, 1) else f"({symbol}) ** {power:g}"

    @property
    def is_plain_number(self) -> bool:
        return self.scale == 1 and self.text in ("", "dimensionless", "ct", "count")

    def to_difference(self, power: float = 1.0) -> "Unit":
        return replace(self, difference_power=power)


def get_unit(value: Any) -> Unit | None:
    """The unit of a quantity, or of an astropy column."""
    if isinstance(value, get_class("pint", "Quantity")):
        return Unit("pint", f"{value.units:D}", symbol=f"{value.units:~P}", native=value.units)
    unit: Any = getattr(value, "unit", None)
    base_classes = (get_class("astropy.units", name) for name in ("UnitBase", "FunctionUnitBase"))
    if not isinstance(unit, tuple(base_classes)):
        return None
    composite, symbol = get_class("astropy.units", "CompositeUnit"), str(unit)
    if isinstance(unit, composite):  # its text would round the scale to six digits
        text, scale = composite(1, unit.bases, unit.powers).to_string(), float(unit.scale)
        return Unit("astropy", text, scale, symbol, native=unit)
    return Unit("astropy", symbol, symbol=symbol, native=unit)


def get_magnitude(value: Any) -> Any:
    """The value without a pint wrapper. astropy's quantities are arrays of their magnitudes."""
    return value.magnitude if isinstance(value, get_class("pint", "Quantity")) else value


def convert_values(label: str, values: Any, source: Unit, target: Unit) -> Any:
    if target in (source, source.to_difference()):
        return values
    if source.library != target.library:
        raise InputError(
            f"{label} is a {source.library} quantity, but the fit's units are {target.library}'s. "
            "Use one library for all arguments."
        )
    convert = _convert_with_astropy if source.library == "astropy" else _convert_with_pint
    try:
        return convert(values * np.float64(1), source.native, target)
    except (ValueError, TypeError, AttributeError) as error:  # the bases of both libraries' errors
        kind = "" if target.difference_power is None else "a difference in "
        raise InputError(
            f"{label} is in {source}, which cannot be converted to {kind}{target}. Give it in a "
            "compatible unit."
        ) from error


def needs_conversion(source: Unit, target: Unit) -> bool:
    """Whether the two are different units of one kind, as metres and millimetres are."""
    try:
        return bool(convert_values("", np.ones(()), source, target) != 1)
    except InputError:
        return False


def _convert_with_astropy(values: Any, source: Any, target: Unit) -> Any:
    units, imperial = sys.modules["astropy.units"], import_module("astropy.units.imperial")
    expected = target.native
    if expected is None:  # from a file; astropy's parser evaluates no code
        with units.add_enabled_units([imperial, *getattr(source, "bases", ())]):
            expected = units.Unit(target.text)
        expected = expected if target.scale == 1 else units.Unit(target.scale * expected)
    if target.difference_power is None:
        return source.to(expected, values, equivalencies=units.temperature())
    intervals = {units.deg_C: units.K, imperial.deg_F: units.Unit(5 / 9 * units.K)}
    source, expected = (
        intervals.get(unit, getattr(unit, "function_unit", unit)) for unit in (source, expected)
    )
    return values * source.to(expected**target.difference_power)


def _convert_with_pint(values: Any, source: Any, target: Unit) -> Any:
    quantity = type(1 * source**0)  # of the source's registry, since pint mixes no registries
    if target.difference_power is None:
        return quantity(values, source).m_as(target.text)
    step, expected = (quantity(1, unit) - quantity(0, unit) for unit in (source, target.text))
    if step.magnitude == 1 == expected.magnitude:
        return values * step.m_as(expected.units**target.difference_power)
    # pint gives a difference of logarithmic values as a ratio, which is not proportional to it.
    names = (f"{source:D}", target.text)
    if target.difference_power == 1 and all(name.startswith("decibel") for name in names):
        return values
    raise ValueError("a difference of logarithmic values has no linear unit")


@dataclass
class UnitTable:
    """The unit of each argument, by label. A number without a unit is taken to be in it already."""

    by_label: dict[str, Unit] = field(default_factory=dict)
    is_recording: bool = False  # the first quantity in y, and in each leaf of x, sets its unit
    has_one_x_unit: bool = False  # the columns of x are coordinates of points

    def get(self, label: str) -> Unit | None:
        """The unit of the argument; for a part such as `x['a']`, its own or that of the whole."""
        if match := _FIXED_NOISE_LABEL.fullmatch(label):
            return self.by_label.get(f"noise.{match[1]}")
        if label in _POSITIONS_IN_X + _DISTANCES_IN_X and (unit := self.by_label.get("x")):
            return unit if label in _POSITIONS_IN_X else unit.to_difference()
        return self.by_label.get(label) or self.by_label.get(get_argument_name(label))

    def convert(self, label: str, values: Any, source: Unit) -> Any:
        """The magnitudes `values`, from the unit `source` to that of the argument."""
        if (target := self.get(label)) is not None:
            return convert_values(label, values, source, target)
        argument = get_argument_name(label)
        if self.is_recording and argument in ("x", "y"):
            is_own = argument == "x" and not self.has_one_x_unit
            self.by_label[label if is_own else argument] = source
        elif not source.is_plain_number:
            cause = _CAUSES.get(argument, "the fit knows no unit for it")
            raise InputError(
                f"{label} is in {source}, but {cause}. Pass plain numbers in the unit that you "
                "mean, as with .to_value(unit) in astropy or .m_as(unit) in pint."
            )
        return values


_CAUSES = {
    "x": "it had no unit in the fit, or its columns each had their own",
    "y": "it had no unit in the fit",
    "sigma": "y has no unit, or the noise's scale is not in the unit of y",
    "x_sigma": "x has no unit, or its columns have different ones",
}


def get_argument_name(label: str) -> str:
    """ "x" for the label "x['a']" or "x.a"."""
    return label.partition("[")[0].partition(".")[0]
