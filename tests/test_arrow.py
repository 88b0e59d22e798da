"""Arrow tables and dictionary columns, on their own and inside pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import assert_same, fit, line

X, Y = line()
GROUPS = [None, *np.resize(["w", "u", "v"], len(X) - 1).tolist()]
CONVERTERS = {
    "table": lambda table: table,
    "dict": lambda table: dict(zip(table.column_names, table.columns, strict=True)),
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


def test_a_dictionary_column_is_its_text(convert):
    chunks = [pa.array(part).dictionary_encode() for part in (GROUPS[:29], GROUPS[29:])]
    data = convert(pa.table({"a": X, "g": pa.chunked_array(chunks), "y": Y}))
    frame = pd.DataFrame({"a": X, "g": GROUPS, "y": Y})
    result, expected = (fit("y ~ a + g", x, missing="drop") for x in (data, frame))
    assert_same(result, expected)
    assert_allclose(expected.predict(data), expected.predict(frame))


def test_an_ordered_dictionary_keeps_its_order(convert):
    groups = pa.array(pd.Categorical(GROUPS, ["w", "u", "v"], ordered=True))
    result = fit("y ~ a + g", convert(pa.table({"a": X, "g": groups, "y": Y})), missing="drop")
    assert result.names[2:4] == ["g[T.u]", "g[T.v]"]


def test_a_null_in_a_dictionary_of_numbers_is_missing():
    table = pa.table({"a": pa.array([None, *X[1:]]).dictionary_encode()})
    for x in (table, table["a"]):
        result = fit(jl.Linear(), x, Y, missing="drop")
        assert_allclose(result.w[::-1], np.polyfit(X[1:], Y[1:], 1))
