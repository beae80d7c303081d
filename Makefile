VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/installed
	$(BIN)/python export/build_engines.py
	$(BIN)/python -c "from skimage import data, io; io.imsave('$(VENV)/coffee.png', data.coffee())"
	$(BIN)/ovdet detect $(VENV)/coffee.png -p cup -p spoon -p espresso -p giraffe --masks --save demo.jpg

test: $(VENV)/installed
	$(BIN)/pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --no-compile -e ".[dev]"
	touch $@
