PYTHON ?= python3

.PHONY: test test-extended demo lint docs bench sweep accuracy calibration

test: .venvs/test/installed
	$(<D)/bin/python -m pytest -n auto

test-extended: .venvs/test/installed
	$(<D)/bin/python -m pytest -n auto --extended

demo: .venvs/demo/installed
	$(<D)/bin/python examples/textbook.py
	$(<D)/bin/python examples/outliers.py

lint: .venvs/lint/installed
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy jaxlik
	$(<D)/bin/lint-imports

docs: .venvs/docs/installed
	$(<D)/bin/mkdocs build --strict

bench: .venvs/bench/installed
	$(<D)/bin/python -m benchmarks $(ROWS)

accuracy: .venvs/bench/installed
	$(<D)/bin/python -m benchmarks.accuracy

sweep: .venvs/bench/installed
	$(<D)/bin/python -m benchmarks.sweep $(CASES)

calibration: .venvs/test/installed
	$(<D)/bin/python -m benchmarks.calibration $(REPLICATES)

# One environment per extra, so that the peers and their pytest plugins stay out of the tests.
.venvs/%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
