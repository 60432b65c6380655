# `make demo` and `make test` set up all that they need, inside this folder.
#
#   KERNELS=1 or 0   compile the CUDA kernels, or not (default: if there is an NVIDIA driver)
#   FAMILIES=half    compile only these GEMM families, separated by ';'
#   ARGS=...         more arguments for pytest or the benchmarks

PYTHON ?= python3
VENV ?= .venv
DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
KERNELS ?= $(DRIVER)

ifeq ($(DRIVER),1)
EXTRAS := test,cuda
else
EXTRAS := test
endif
ENVIRONMENT := $(VENV)/installed-$(DRIVER)
# Apart from VENV, because the build needs the oldest jaxlib and VENV may have any.
TOOLCHAIN := build/toolchain
TOOLCHAIN_PACKAGES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["tool"]["scikit-build"]["build"]["requires"])

# initcheck does not see TMA's stores, so it would blame every copy of a result to the host. The
# tools themselves crash at random unless launches block and modules load eagerly.
SANITIZER_FLAGS := --check-api-memory-access no --force-blocking-launches --report-api-errors no
OUR_KERNELS := --kernel-name kns=jaxgemm

.PHONY: demo test benchmark sanitize lint kernels clean

demo: $(ENVIRONMENT) kernels
	$(VENV)/bin/python examples/quickstart.py

test: $(ENVIRONMENT) kernels
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal \
		$(if $(filter 1,$(KERNELS)),--require-library) $(ARGS)

benchmark: $(ENVIRONMENT) kernels
	$(VENV)/bin/python -m benchmarks $(ARGS)

# Each allocation stands alone, so that the tools see every buffer's bounds. initcheck watches
# XLA's kernels too, or it would miss what they write; XLA's autotuner reads unwritten memory.
sanitize: $(ENVIRONMENT) kernels
	for tool in "memcheck $(OUR_KERNELS)" "racecheck $(OUR_KERNELS)" initcheck; do \
		CUDA_MODULE_LOADING=EAGER XLA_PYTHON_CLIENT_ALLOCATOR=platform \
		XLA_FLAGS=--xla_gpu_autotune_level=0 SANITIZER="$$tool" \
			compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(SANITIZER_FLAGS) $(VENV)/bin/python -m tests.sanitize || exit; \
	done

lint: $(ENVIRONMENT)
	$(VENV)/bin/pip install --quiet -r .ci/linters.txt
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu' \
		| xargs $(VENV)/bin/clang-format --dry-run --Werror

ifeq ($(KERNELS),1)
kernels: export PATH := $(CURDIR)/$(TOOLCHAIN)/bin:$(PATH)
kernels: $(TOOLCHAIN)/installed
	@echo "== CUDA kernels: compiling what is out of date (a few minutes the first time)"
	@$(TOOLCHAIN)/bin/cmake -S . -B build/kernels -G Ninja --log-level=WARNING \
		-DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(CURDIR)/$(TOOLCHAIN)/bin/python" \
		-DJAXGEMM_FAMILIES="$(FAMILIES)"
	@$(TOOLCHAIN)/bin/cmake --build build/kernels
	@$(TOOLCHAIN)/bin/cmake --install build/kernels --prefix .
	@echo "== CUDA kernels: compiled, in jaxgemm/libjaxgemm.so"
else
kernels:
	@echo "== CUDA kernels: not compiled. They are with an NVIDIA driver, or with KERNELS=1."
endif

$(ENVIRONMENT): pyproject.toml
	@echo "== Installing jaxgemm[$(EXTRAS)] into $(VENV)"
	$(PYTHON) -m venv $(VENV)
	JAXGEMM_KERNELS=0 $(VENV)/bin/pip install --editable ".[$(EXTRAS)]"
	@touch $@

$(TOOLCHAIN)/installed: pyproject.toml
	@echo "== Installing nvcc and CUTLASS into build/toolchain"
	$(PYTHON) -m venv $(TOOLCHAIN)
	set -f; $(TOOLCHAIN)/bin/pip install "cmake>=3.26" ninja \
		$$($(TOOLCHAIN)/bin/python -c '$(TOOLCHAIN_PACKAGES)')
	@touch $@

clean:
	rm -rf build $(VENV) jaxgemm/libjaxgemm.so
