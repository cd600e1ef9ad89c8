# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
ORT_HEADERS := build/onnxruntime/include/onnxruntime/core/session

.PHONY: demo test test-outside test-downloads lint bench docs models

demo: .venv/.package
	$(BIN)/python benchmarks/demo.py $(TEXT)

test: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not (outside or slow or downloads)"

# Also needs Node, and micromamba to fetch onnxruntime's header.
test-outside: .venv/.test .venv/.outside tests/programs/node_modules $(ORT_HEADERS)
	ORT_INCLUDE=$(abspath $(ORT_HEADERS)) $(BIN)/pytest -q -n auto --maxprocesses 4 -m "outside or slow"

# Packs real models, which come to several gigabytes.
test-downloads: .venv/.test
	$(PIP) --no-deps silero-vad ddddocr
	$(BIN)/pytest -q -m downloads

lint: .venv/.lint .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.test .venv/.bench
	$(BIN)/python benchmarks/packing.py $(TEXT) --chart docs/packing.svg
	$(BIN)/python benchmarks/recurrent.py
	$(BIN)/python benchmarks/movement.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/torch_tagger.py
	$(BIN)/python benchmarks/saved_models.py

docs: .venv/.package
	$(BIN)/python tests/generated_docs.py

models: .venv/.package
	for script in tagger classifier stream; do $(BIN)/python export/$$script.py || exit; done

.venv/.created:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/.package: .venv/.created pyproject.toml $(shell find native -type f)
	$(PIP) --editable . --config-settings cmake.define.ONNXSEQ_WERROR=$(if $(CI),ON,OFF)
	touch $@

.venv/.test .venv/.outside .venv/.lint .venv/.bench: .venv/.%: .venv/.package
	$(PIP) --group $*
	touch $@

tests/programs/node_modules: tests/programs/package.json
	cd tests/programs && npm install --no-audit --no-fund --no-package-lock
	touch $@

$(ORT_HEADERS):
	micromamba create --yes --quiet --prefix $(abspath build/onnxruntime) --channel conda-forge \
		--no-deps "onnxruntime-cpp=1.24.2=*_cpu"
