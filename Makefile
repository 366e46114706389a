# `make demo` and `make test` each do all their own set-up, in .venv and .build.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
TEST_JOBS ?= 2
LOCKS := docker/locks
ENGINE_ANSWERS := docker info >/dev/null 2>&1

.PHONY: demo check test image test-gpu-image lint docs reference pictures lock clean

# With a Docker engine the hosts are containers; without one, they are local processes.
# The installs come late, so that a machine that cannot run the demo is told at once.
demo: | $(BIN)/python
	@if $(ENGINE_ANSWERS); then ./build.sh cpu; \
	elif [ "$$(uname)" = Linux ]; then $(MAKE) .venv/.frameworks; \
	else echo "Outside Linux the demo needs a Docker engine. Start one." >&2; exit 1; fi
	$(MAKE) .venv/.client
	$(BIN)/trainshed run examples/fairseq/job.yaml

# The quick tier, which needs neither Docker nor a framework.
check: lint docs
	$(BIN)/pytest --numprocesses $(TEST_JOBS) tests/unit $(PYTEST_ARGS)

test:
	$(MAKE) --jobs 2 image .venv/.frameworks .build/sdk-v2/.installed .build/sdk-v3/.installed
	$(BIN)/pytest --numprocesses $(TEST_JOBS) --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

image:
	@if $(ENGINE_ANSWERS); then ./build.sh cpu; fi

# Too large for every run: it builds 15 GB, with Horovod compiled twice. It needs no GPU.
test-gpu-image: .venv/.frameworks
	./build.sh gpu --no-efa
	$(BIN)/pytest tests/image/gpu_image.py $(PYTEST_ARGS)

lint: .venv/.client
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/shellcheck build.sh .ci/run docker/*.sh

# It fails on a broken link. The site has the repository's layout, so that a link works in both.
docs: .venv/.client
	rm -rf .build/manual && mkdir -p .build/manual/examples
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs .build/manual
	cp -R examples/full-size .build/manual/examples
	rm -r .build/manual/docs/tools
	$(BIN)/zensical build --clean --strict

reference: .venv/.client
	$(BIN)/python docs/tools/reference.py
	$(BIN)/trainshed schema >docs/job.schema.json

pictures: .venv/.client
	$(BIN)/python docs/tools/pictures.py

lock:
	docker/lock.sh

clean:
	rm -rf .venv .build .cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "This needs Python 3.11. Install it, or name it: make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.client: pyproject.toml $(LOCKS)/development.txt | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --requirement $(LOCKS)/development.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.build/.fairseq: docker/build-wheel.sh $(LOCKS)/build.txt $(LOCKS)/fairseq.txt $(wildcard docker/patches/fairseq/*)
	rm -rf .build/tools .build/wheels
	$(PYTHON) -m venv .build/tools
	.build/tools/bin/pip install --quiet --no-deps --requirement $(LOCKS)/build.txt
	docker/build-wheel.sh .build/tools/bin/python $(LOCKS)/fairseq.txt docker/patches/fairseq .build/wheels
	touch $@

# TensorFlow and Horovod are only in the image. AWS's toolkit has a `train` too, so ours goes in last.
.venv/.frameworks: .build/.fairseq docker/install-frameworks.sh $(LOCKS)/torch.txt $(LOCKS)/torch-itself.txt | .venv/.client
	docker/install-frameworks.sh $(BIN)/python $(LOCKS)/torch.txt
	$(BIN)/pip install --quiet --no-deps --force-reinstall .build/wheels/fairseq-*.whl --editable .
	touch $@

# The two SageMaker SDKs have one import name, so the tests run each in an environment of its own.
.build/sdk-%/.installed: $(LOCKS)/sdk-%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	touch $@
