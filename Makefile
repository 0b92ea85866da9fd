# Every target sets up what it needs, in a virtual environment of its own.
export PYTHON ?= python3
VENV := .venv
BENCH_VENV := .venv-bench
NATIVE := pyproject.toml CMakeLists.txt $(shell find native -type f)
# Where .ci/run puts the S3 server.
export PATH := $(PATH):$(CURDIR)/build/seaweedfs/bin

# The folder's name reaches the shell as a variable's value, whatever characters it has.
unexport DATA
export DEMO_DATA := $(value DATA)

.PHONY: demo test lint bench wheel
.SECONDARY:

demo: $(VENV)/has-demo
	tests/isolated $(VENV)/bin/python examples/demo.py runs/demo "$$DEMO_DATA"

test: $(VENV)/has-test
	tests/isolated $(VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/has-bench
	tests/isolated $(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

wheel: $(VENV)/has-wheel
	rm -rf dist wheelhouse
	$(VENV)/bin/pip wheel -q --no-deps --wheel-dir dist .
	PATH="$$PWD/$(VENV)/bin:$$PATH" auditwheel repair dist/*.whl
	scripts/check-wheel $(VENV)/bin/python wheelhouse/*.whl

%/has-package: $(NATIVE) requirements/base.txt
	scripts/system-packages
	test -x $*/bin/pip || "$$PYTHON" -m venv $*
	$*/bin/pip install -q -r requirements/base.txt -e .
	touch $@

$(VENV)/has-%: $(VENV)/has-package $(wildcard requirements/*.txt)
	$(VENV)/bin/pip install -q -r requirements/$*.txt
	touch $@

$(BENCH_VENV)/has-bench: $(BENCH_VENV)/has-package $(wildcard requirements/*.txt)
	scripts/system-packages dataset-fashion-mnist iproute2 libopencv-dev libturbojpeg0-dev pkg-config redis-server
	$(BENCH_VENV)/bin/pip install -q -r requirements/bench.txt
	touch $@
