# Every target installs what it needs into .venv first.
UV := $(shell command -v uv || echo .tools/bin/uv)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
export VLLM_NO_USAGE_STATS := 1
# Without bytecode, every import of vLLM takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve demo test test-all test-gpu lint lock

serve: .venv/.server
	$(BIN)/conformative serve $(ARGS)

demo: .venv/.server .venv/.eval
	$(BIN)/conformative run demo --out runs/demo $(ARGS)

test: .venv/.server .venv/.eval .venv/.dev
	$(PYTEST) $(ARGS)

test-all: .venv/.server .venv/.eval .venv/.dev
	$(PYTEST) -m '' $(ARGS)

test-gpu: .venv/.server .venv/.eval .venv/.dev
	CONFORMATIVE_DEVICE=gpu $(PYTEST) --numprocesses 4 $(ARGS) \
		$(foreach name,modes sampling dead_rows families kinds loading spread speculation,tests/server/engine/test_$(name).py)
	$(BIN)/python -m benchmarks.gpu_pair

lint: .venv/.server .venv/.eval .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --all-extras --python-version $(file <.python-version) \
		--python-platform x86_64-manylinux_2_36 --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv

# uv downloads this version of Python if the machine lacks it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

# A stamp file for each extra records that it is installed. Asking for help writes the bytecode.
.venv/.%: pyproject.toml requirements.lock .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --constraints requirements.lock --editable '.[$*]'
	$(if $(filter server,$*),$(BIN)/conformative serve --help=all >/dev/null)
	touch $@
