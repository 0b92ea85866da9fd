# Every target sets up what it needs, in a virtual environment of its own.
export PYTHON ?= python3
VENV := .venv
BENCH_VENV := .venv-bench
# The second environment: a CUDA build of torch, with torchvision, timm and the training frameworks.
PEERS_VENV := .venv-peers
# Only LeRobot, which tests and benchmarks start as a program.
LEROBOT_VENV := .venv-lerobot
NATIVE := pyproject.toml CMakeLists.txt $(shell find native -type f)
# Where .ci/run puts the S3 server.
export PATH := $(PATH):$(CURDIR)/build/seaweedfs/bin

export NO_ALBUMENTATIONS_UPDATE := 1

# The folder's name reaches the shell as a variable's value, whatever characters it has.
unexport DATA
export DEMO_DATA := $(value DATA)

.PHONY: demo test test-peers test-cuda test-lerobot lint bench bench-peers bench-lerobot wheel
.SECONDARY:

demo: $(VENV)/has-demo
	tests/isolated $(VENV)/bin/python examples/demo.py runs/demo "$$DEMO_DATA"

test: $(VENV)/has-test
	tests/isolated $(VENV)/bin/python -m pytest -m "not peers" -n 3 --dist loadfile $(ARGS)

test-peers: $(PEERS_VENV)/has-peers
	tests/isolated $(PEERS_VENV)/bin/python -m pytest -m peers $(ARGS)

test-cuda: $(PEERS_VENV)/has-peers
	tests/isolated tests/cuda/standin/run $(PEERS_VENV)/bin/python -m pytest -m "gpu and not nccl" $(ARGS)
	tests/isolated tests/cuda/standin/run $(PEERS_VENV)/bin/python -m tests.cuda.without_waits

test-lerobot bench-lerobot: export LEROBOT_PYTHON := $(CURDIR)/$(LEROBOT_VENV)/bin/python

test-lerobot: $(VENV)/has-test $(LEROBOT_VENV)/has-lerobot
	tests/isolated $(VENV)/bin/python -m pytest tests/packing/sources/test_lerobot_peer.py $(ARGS)

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/has-bench
	tests/isolated $(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

bench-peers: $(PEERS_VENV)/has-peers
	scripts/system-packages ffmpeg
	tests/isolated $(PEERS_VENV)/bin/python -m benchmarks --peers $(ARGS)

bench-lerobot: $(VENV)/has-test $(LEROBOT_VENV)/has-lerobot
	tests/isolated $(VENV)/bin/python -m benchmarks lerobot

wheel:
	scripts/system-packages
	rm -rf dist wheelhouse
	"$$PYTHON" -m venv --clear build/wheel-tools
	build/wheel-tools/bin/pip install -q -r requirements/wheel.txt
	build/wheel-tools/bin/pip wheel -q --no-deps --wheel-dir dist .
	PATH="$$PWD/build/wheel-tools/bin:$$PATH" auditwheel repair dist/*.whl

TORCH := requirements/torch.txt
$(PEERS_VENV)/has-package: TORCH := requirements/torch-peers.txt

%/has-package: $(NATIVE) $(wildcard requirements/torch*.txt)
	scripts/system-packages
	test -x $*/bin/pip || "$$PYTHON" -m venv $*
	$*/bin/pip install -q -r $(TORCH) -e .
	touch $@

$(VENV)/has-%: $(VENV)/has-package $(wildcard requirements/*.txt)
	$(VENV)/bin/pip install -q -r $(TORCH) -r requirements/$*.txt
	touch $@

$(BENCH_VENV)/has-bench: $(BENCH_VENV)/has-package $(wildcard requirements/*.txt)
	scripts/system-packages dataset-fashion-mnist iproute2 libopencv-dev libturbojpeg0-dev pkg-config redis-server
	$(BENCH_VENV)/bin/pip install -q -r $(TORCH) -r requirements/bench.txt
	touch $@

$(PEERS_VENV)/has-peers: $(PEERS_VENV)/has-package $(wildcard requirements/*.txt)
	$(PEERS_VENV)/bin/pip install -q -r requirements/peers.txt
	touch $@

$(LEROBOT_VENV)/has-lerobot: $(wildcard requirements/lerobot.*)
	micromamba create -q -y -p "$$PWD/$(LEROBOT_VENV)" -f requirements/lerobot.yml
	$(LEROBOT_VENV)/bin/python -m pip install -q -r requirements/lerobot.txt
	touch $@
