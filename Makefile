VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-wheel

demo: $(VENV)/installed
	$(BIN)/python export/build_engines.py
	$(BIN)/python -c "from skimage import data, io; io.imsave('$(VENV)/astronaut.png', data.astronaut())"
	$(BIN)/ovdet detect $(VENV)/astronaut.png -p woman -p face -p helmet -p flag -p giraffe --masks --save demo.jpg

# Three processes: the export tests hold on to many gigabytes, and Ray takes over the handlers that report a crash.
test: $(VENV)/installed
	$(BIN)/pytest tests/export
	$(BIN)/pytest --ignore tests/export --ignore tests/runtime/test_ray.py
	$(BIN)/pytest tests/runtime/test_ray.py

# Needs the bundle that `make test` builds.
test-wheel: $(VENV)/installed
	.ci/wheel $(BIN)/python

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --no-compile -e ".[dev]"
	touch $@
