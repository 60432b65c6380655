# Each target sets up all that it needs, inside this folder. `make docs` writes the manual as a site
# to build/site/html, and `make wheel` writes a manylinux wheel and an sdist to dist.
#
#   KERNELS=1 or 0   compile the CUDA kernels, or not (default: if there is an NVIDIA driver)
#   FAMILIES=half    compile only these GEMM families, separated by ';'
#   ARGS=...         more arguments for pytest or the benchmarks
#   GLIBC=2.17       build the wheel for this glibc, not this machine's. That needs micromamba.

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
# tools themselves crash or hang at random unless launches block, modules load eagerly, and they
# leave alone the compilers that XLA starts.
SANITIZER_FLAGS := --check-api-memory-access no --force-blocking-launches --report-api-errors no \
	--target-processes application-only
OUR_KERNELS := --kernel-name kns=jaxgemm

.PHONY: demo test benchmark sanitize lint docs wheel kernels clean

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

# The site is built from a copy of what the pages link to, in the same places, so no link changes.
docs: build/tools/docs/installed
	rm -rf build/site
	mkdir -p build/site/pages
	cp -R *.md LICENSE benchmarks docs examples site/reference.md build/site/pages
	cp site/zensical.toml build/site
	build/tools/docs/bin/zensical build --strict --config-file build/site/zensical.toml
	build/tools/docs/bin/linkchecker --no-status --no-warnings build/site/html/index.html
	@echo "== The site starts at build/site/html/index.html"

# `build` makes the wheel from the sdist, which shows that the sdist is complete.
wheel: export PATH := $(CURDIR)/build/tools/wheel/bin:$(PATH)
wheel: build/tools/wheel/installed
	rm -rf build/dist
	JAXGEMM_KERNELS=1 python -m build --outdir build/dist \
		-C cmake.define.JAXGEMM_FAMILIES="$(FAMILIES)"
	auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

# conda-forge's compiler links against the glibc that we name. Its libstdc++ is newer than those
# systems have, so that goes into the library, where the linker's --exclude-libs keeps it private.
# Its own specs would make the library search this folder at run time.
ifdef GLIBC
MACHINE := $(shell uname -m)
COMPILER := build/tools/glibc-$(GLIBC)
wheel: export CXX := $(CURDIR)/$(COMPILER)/bin/$(MACHINE)-conda-linux-gnu-g++
wheel: export CUDAHOSTCXX = $(CXX)
wheel: export LDFLAGS += -static-libstdc++ -specs=builtin.specs
wheel: export AUDITWHEEL_PLAT := manylinux_$(subst .,_,$(GLIBC))_$(MACHINE)
wheel: $(COMPILER)/installed

$(COMPILER)/installed: PLATFORM := linux-$(subst x86_64,64,$(MACHINE))
$(COMPILER)/installed:
	micromamba create --yes --prefix "$(CURDIR)/$(COMPILER)" --channel conda-forge \
		gxx_impl_$(PLATFORM)=12 sysroot_$(PLATFORM)=$(GLIBC)
	@touch $@
endif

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

build/tools/%/installed: .ci/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

clean:
	rm -rf build dist $(VENV) jaxgemm/libjaxgemm.so
