PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEMO_READY := $(VENV)/.demo-ready
PYTHON_READY := $(VENV)/.ready
COLAB := $(VENV)/colab
NODE_READY := js/node_modules/.ready

# The installs compile nothing, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-js test-python chromium colab bundle bench

demo: $(DEMO_READY)
	@echo "== Starting the demo; Python takes a few seconds to load PyTorch"
	@$(BIN)/qwidget demo $(ARGS)

# What takes one core runs beside something else. The bundles are rebuilt before any Python test reads them.
test:
	$(MAKE) -j3 test-js chromium colab
	$(MAKE) -j2 lint test-python

lint: $(PYTHON_READY) $(NODE_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd js && npm run check

# The bundle is committed so that installing needs no Node. It must be what the sources give.
test-js: $(NODE_READY)
	cd js && npm test
	@before=$$(cat qwidget/widgets/static/* | cksum); (cd js && npm run build) && \
	{ [ "$$before" = "$$(cat qwidget/widgets/static/* | cksum)" ] || \
	{ echo "qwidget/widgets/static was stale. It is rebuilt now: commit it."; exit 1; }; }

# Three workers suit two cores, since the dashboard's tests often wait.
test-python: $(PYTHON_READY) chromium colab
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

chromium: $(PYTHON_READY)
	@[ -n "$$QWIDGET_CHROMIUM" ] || command -v chromium || command -v chromium-browser || command -v google-chrome || \
	{ [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium fonts-liberation; } || \
	$(BIN)/playwright install chromium

colab: $(COLAB)/.ready

bundle: $(NODE_READY)
	cd js && npm run build

BENCHMARKS ?= first_answer speed language checkpoint cache formats tuning repairs growth memory executor generation deployment onnx_nodes onnx_blame dashboard ppq gpu

bench: $(PYTHON_READY) chromium
	@set -e; for name in $(BENCHMARKS); do echo "== $$name"; TQDM_DISABLE=1 $(BIN)/python -m tests.benchmarks.$$name; done
	$(BIN)/pytest -q -m slow

$(BIN)/python:
	@echo "== Creating $(VENV)"
	@$(PYTHON) -m venv $(VENV)

# Compiling every module ahead of its first use would take longer than the rest of the install.
$(DEMO_READY): pyproject.toml requirements-demo.txt | $(BIN)/python
	@echo "== Installing qwidget, PyTorch and JupyterLab into $(VENV). This happens once; PyTorch is most of the download"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -r requirements-demo.txt
	@touch $@

$(PYTHON_READY): pyproject.toml requirements-demo.txt requirements-dev.txt | $(BIN)/python
	@echo "== Installing the development environment into $(VENV)"
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-compile --no-deps openvino==2026.5.1  # without its telemetry package
	@touch $@ $(DEMO_READY)

# Only the old packages are installed here. A path file lends it the rest of .venv, which pip leaves alone.
SITE := -c "import site; print(site.getsitepackages()[0])"
$(COLAB)/.ready: requirements-colab.txt $(PYTHON_READY)
	@echo "== Installing Colab's widget libraries and Notebook 6 into $(COLAB)"
	$(BIN)/python -m venv --clear --without-pip $(COLAB)
	$(BIN)/python $(SITE) > "$$($(COLAB)/bin/python $(SITE))/development.pth"
	$(COLAB)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts -r requirements-colab.txt
	@touch $@

$(NODE_READY): js/package-lock.json
	cd js && npm ci --no-audit --no-fund
	touch $@
