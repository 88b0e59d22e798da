"""A frame's columns as a formula reads them: numbers or categories, and never damaged text."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxlik.inputs import Reader, is_frame, listing
from jaxlik.inputs.containers import Table, format_column_label, get_class
from jaxlik.status import InputError

BARE, MARKED, IN_CODE = "a", "C(a)", "f(a)"  # the ways that a formula can use a column
MANY_LEVELS = 20  # up to here, text such as "10 mg" or a date may well name groups

_NUMBER = re.compile(r"[\s$€£¥'(+\-−]*[.,]?\d[\d\s.,'’]*([eE][+\-]?\d+)?[\s$€£¥%)\-]*")
# Terminal colour codes, and text inside a pair of HTML tags or Markdown's bold marks.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|<\w[^<>]*>(.+)</\w+>|\*\*(.+)\*\*")


def as_frame(x: Any) -> Any:
    if isinstance(x, Mapping):
        x = Table(x)
    if isinstance(x, Table):
        if len(lengths := set(x.get_lengths())) > 1:
            raise InputError(
                f"x cannot be read as columns: they have the lengths {sorted(lengths)}."
            )
        return x
    if not is_frame(x):
        raise InputError(
            f"A formula needs a data frame, or a dict of columns, as x; got {type(x).__name__}."
        )
    return x if isinstance(x, pd.DataFrame) else nw.from_native(x, eager_only=True)


def column(frame: Any, name: str, reader: Reader) -> pd.Series:
    """The column, indexed by position, and missing where it is masked."""
    names, label = list(frame.columns), format_column_label(name)
    if names.count(name) > 1:
        raise InputError(f"x has several columns called {name!r}. Rename or remove all but one.")
    if name not in names:
        raise InputError(f"x has no column {name!r}; it has {names}.{_hint(name, names)}")
    values = frame[name]
    if isinstance(frame, Table):  # a data frame's columns share its index
        reader.same_index(label, values)
    values = _convert_to_series(label, reader.strip(label, values), len(frame))
    is_numbered = values.index.equals(pd.RangeIndex(len(values)))
    return values if is_numbered else values.reset_index(drop=True)


def _convert_to_series(label: str, values: Any, row_count: int) -> pd.Series:
    if isinstance(values, (get_class("pyarrow", "Array"), get_class("pyarrow", "ChunkedArray"))):
        values = pd.Series(pd.arrays.ArrowExtensionArray(values))
    if isinstance(values, get_class("polars", "Series")):
        values = nw.from_native(values, series_only=True)
    if isinstance(values, nw.Series):
        if values.dtype not in (nw.Enum, nw.Categorical):
            return pd.Series(values.to_numpy())
        order = values.dtype.categories if isinstance(values.dtype, nw.Enum) else None
        texts = values.cast(nw.String).to_numpy()
        return pd.Series(pd.Categorical(texts, order, ordered=order is not None))
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, pd.ArrowDtype):
            return _decode_dictionary(values)
        is_native = not isinstance(values.dtype, np.dtype) or values.dtype.isnative
        return values if is_native else _convert_array(label, values.to_numpy(), row_count)
    if isinstance(values, np.ndarray | np.generic) or hasattr(values, "__dlpack__"):
        return _convert_array(label, values, row_count)
    try:
        return pd.Series(values, pd.RangeIndex(row_count))
    except ValueError as error:
        raise InputError(f"{label} cannot be read as a column: {error}.") from None


def _convert_array(label: str, values: Any, row_count: int) -> pd.Series:
    data, mask = np.asarray(np.ma.getdata(values)), np.ma.getmaskarray(values)
    if data.ndim > 1:
        raise InputError(
            f"{label} has shape {data.shape}, but a formula needs one value per row in each column."
        )
    # FITS files hold text as bytes, and numbers in big-endian order.
    data = data.astype(str if data.dtype.kind == "S" else data.dtype.newbyteorder("="), copy=False)
    series = pd.Series(np.broadcast_to(data, row_count))
    if not mask.any():
        return series
    nullable = series.convert_dtypes() if data.dtype.kind in "biu" else series
    return nullable.mask(np.broadcast_to(mask, row_count))


def _decode_dictionary(values: pd.Series) -> pd.Series:
    """An Arrow dictionary as categories: in its order if it is ordered, and otherwise sorted."""
    if not isinstance(values.dtype.pyarrow_dtype, get_class("pyarrow", "DictionaryType")):
        return values
    decoded = values.array.__arrow_array__().to_pandas()
    levels = decoded.cat.categories
    return decoded if decoded.cat.ordered else decoded.cat.reorder_categories(levels.sort_values())


def _hint(name: str, names: list[Any]) -> str:
    by_look = {str(other).strip().casefold(): other for other in names}
    if close := difflib.get_close_matches(name.casefold(), by_look, 1, cutoff=0.7):
        return f" Did you mean {by_look[close[0]]!r}?"
    if len(names) == 1 or any(look.startswith("unnamed: ") for look in by_look):
        return " If the file has a title row or another separator, pass skiprows= or sep=."
    return ""


def numbers(name: str, values: pd.Series) -> pd.Series:
    if values.dtype == np.float64:
        return values
    if pd.api.types.infer_dtype(values) == "boolean":
        return values.astype("boolean")
    return pd.Series(Reader().array(f"The column {name!r}", values), copy=False)


def typed(name: str, values: pd.Series, uses: Collection[str]) -> pd.Series:
    """The column as categories or as numbers, going by what it holds and how it is used."""
    kind = pd.api.types.infer_dtype(values)
    is_text = kind in ("string", "mixed", "mixed-integer")
    is_meant = set(uses) == {MARKED} or kind == "categorical"
    if not (is_text or is_meant or (kind == "boolean" and IN_CODE not in uses)):
        is_label = MARKED in uses and kind == "integer" and not values.hasnans
        return values.astype(np.int64) if is_label else numbers(name, values)
    values = _categories(values)
    _refuse_damage(name, values, is_meant=is_meant or MARKED in uses or not is_text)
    return values


def _categories(values: pd.Series) -> pd.Series:
    """With levels that JSON can hold, so that intervals and dates become their text."""
    found = values.astype("category")
    levels = found.cat.categories.tolist()
    return found.cat.rename_categories(
        [level if isinstance(level, str | int | float) else str(level) for level in levels]
    )


def recoded(name: str, values: pd.Series, levels: list[Any], is_ordered: bool) -> pd.Series:
    """New rows in the categories of the fit."""
    found = _categories(values).cat.remove_unused_categories()
    places = {level: place for place, level in enumerate(levels)}
    if unseen := [level for level in found.cat.categories if level not in places]:
        raise InputError(
            f"The column {name!r} has {unseen[0]!r} at {listing(found == unseen[0])}, a category "
            f"that the fit never saw. It had {levels}."
        )
    codes = np.array([*(places[level] for level in found.cat.categories), -1])
    return pd.Series(pd.Categorical.from_codes(codes[found.cat.codes], levels, is_ordered))


def _refuse_damage(name: str, values: pd.Series, is_meant: bool) -> None:
    levels = values.cat.categories.tolist()

    def refuse(level: Any, problem: str, remedy: str) -> None:
        found = f"{level!r} at {listing(values == level)}"
        raise InputError(f"The column {name!r} {problem}: it has {found}. {remedy}")

    mark = f"If they are categories, write C({name})."
    if not is_meant and levels:
        odd = [level for level in levels if not _NUMBER.fullmatch(str(level))]
        with_digits = [level for level in levels if re.match(r"\W*\d", str(level))]
        is_many = len(levels) > MANY_LEVELS
        if 2 * len(odd) <= len(levels) or (is_many and 2 * len(with_digits) >= len(levels)):
            unreadable = [level for level in levels if not re.fullmatch(r"-?[\d.]+", str(level))]
            refuse(
                (odd or unreadable or levels)[0],
                "is text that looks like numbers",
                "Convert it, as with decimal=',', thousands= or na_values= in pd.read_csv, or "
                f"with pd.to_numeric. {mark}",
            )
        if is_many and 2 * len(levels) > values.count():
            refuse(levels[0], "has another text in nearly every row", mark)
    spellings: dict[str, Any] = {}
    for level in (level for level in levels if isinstance(level, str)):
        if level != level.strip() or not level:
            remedy = "Remove them with .str.strip(), and make blank entries missing."
            refuse(level, "has stray spaces or blanks", remedy)
        plain = unicodedata.normalize("NFKC", _MARKUP.sub(r"\1\2", level))
        look = "".join(filter(str.isprintable, plain))
        other = spellings.setdefault(look.casefold().rstrip("."), level)
        if other != level and not is_meant:
            refuse(level, f"spells {other!r} in two ways", f"Give them one spelling. {mark}")
