"""Every row of the benchmark. To profile one:

row = find("ols-tall")
data = row.draw()
row.ours(data)
"""

from benchmarks import rows, rows_formula, rows_geometry, rows_inference, rows_likelihoods

ROWS = tuple(
    row
    for module in (rows, rows_likelihoods, rows_inference, rows_geometry, rows_formula)
    for row in module.ROWS
)


def find(name: str) -> rows.Row:
    """The main row of that name."""
    return {row.name: row for row in reversed(ROWS)}[name]
