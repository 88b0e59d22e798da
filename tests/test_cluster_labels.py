"""`clusters=` is read like every other per-row argument."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxlik as jl
from jaxlik.inference.cluster_labels import encode_clusters
from tests.common import fit, line

X, Y = line()
FIRMS = np.arange(len(X)) // 4
IS_DROPPED = (FIRMS == 2) | (np.arange(len(X)) == 21)
GAPPY_Y = np.where(IS_DROPPED, np.nan, Y)
GAPPY_FIRMS = [
    None if is_dropped else int(f) for f, is_dropped in zip(FIRMS, IS_DROPPED, strict=True)
]


def assert_same_partition(codes, expected):
    assert_array_equal(codes[:, None] == codes[None, :], expected[:, None] == expected[None, :])


def test_clusters_with_another_index_are_refused():
    frame = pd.DataFrame({"x": X, "y": Y, "firm": FIRMS})
    result = fit("y ~ x", frame)
    for shuffled in (frame.sample(frac=1, random_state=0).firm, frame[["firm"]][::-1]):
        with pytest.raises(jl.InputError, match="index"):
            result.with_errors("sandwich", clusters=shuffled)
    assert_same_partition(encode_clusters(result, frame[["firm"]].astype(str))[0][:60], FIRMS)


@pytest.mark.parametrize(
    "labels",
    [
        GAPPY_FIRMS,
        [pd.NA if firm is None else f"firm {firm}" for firm in GAPPY_FIRMS],
        np.ma.array(np.where(IS_DROPPED, 0, FIRMS), mask=IS_DROPPED),
        pd.Series(GAPPY_FIRMS, dtype="Int64").astype("category"),
        pl.Series(GAPPY_FIRMS).cast(pl.String),
    ],
    ids=["None", "NA", "masked", "category", "polars"],
)
def test_only_fitted_rows_need_a_label(labels):
    (codes,) = encode_clusters(fit(jl.Linear(), X, GAPPY_Y, missing="drop"), labels)
    assert_same_partition(codes[:60][~IS_DROPPED], FIRMS[~IS_DROPPED])
    assert len(np.unique(codes)) == codes.max() + 1 == 14
    with pytest.raises(jl.InputError, match="missing labels at rows 8, 9, 10, 11, 21"):
        encode_clusters(fit(jl.Linear(), X, Y), labels)


def test_a_batch_needs_the_labels_of_rows_that_any_member_fitted():
    fits = jl.fit_batch(jl.Linear(), X, np.stack([GAPPY_Y, GAPPY_Y]), missing="drop")
    (codes,) = encode_clusters(fits, GAPPY_FIRMS)
    assert_same_partition(codes[~IS_DROPPED], FIRMS[~IS_DROPPED])
    fits = jl.fit_batch(jl.Linear(), X, np.stack([GAPPY_Y, Y]), missing="drop")
    with pytest.raises(jl.InputError, match="missing labels"):
        encode_clusters(fits, GAPPY_FIRMS)
