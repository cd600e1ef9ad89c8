# The programs and builds that `make test-outside` runs. None of them needs .venv.
ORT_HEADERS := build/onnxruntime/include/onnxruntime/core/session
CONDA := micromamba create --yes --quiet --channel conda-forge
UV := build/uv/bin/uv --quiet
ARM_CXX := aarch64-linux-gnu-g++
SANITIZE := -Og -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
REPLAY = -std=c++17 -Wall -Wextra -Werror -pthread -isystem $(ORT_HEADERS) $< -ldl -o $@

# Without the cross-compiler, its test skips and says so.
ARM := $(if $(shell command -v $(ARM_CXX)),aarch64)

.PHONY: programs aarch64
programs: build/sanitized/libonnxseq.so tests/programs/node_modules build/sanitized/replay $(ARM)
aarch64: build/aarch64/libonnxseq.so build/aarch64/replay build/aarch64/onnxruntime

build/sanitized/libonnxseq.so: OPTIONS = -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(SANITIZE) -D_GLIBCXX_ASSERTIONS"
build/sanitized/libonnxseq.so: EMULATE = -DONNXSEQ_EMULATE=$(if $(shell grep -s -m1 avx512_vnni /proc/cpuinfo),OFF,ON)
build/aarch64/libonnxseq.so: OPTIONS = -DCMAKE_CXX_COMPILER=$(ARM_CXX) \
	-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64

build/%/libonnxseq.so: $(NATIVE)
	cmake -S native -B $(@D) --log-level=WARNING -DONNXSEQ_WERROR=ON -DCMAKE_RULE_MESSAGES=OFF \
		$(OPTIONS) $(EMULATE)
	+cmake --build $(@D) -- --no-print-directory
	touch $@

build/sanitized/replay: tests/programs/replay.cpp | $(ORT_HEADERS)
	mkdir -p $(@D)
	$(CXX) -fsanitize=address,undefined $(REPLAY)

build/aarch64/replay: tests/programs/replay.cpp | $(ORT_HEADERS)
	mkdir -p $(@D)
	$(ARM_CXX) $(REPLAY)

build/aarch64/onnxruntime: | build/uv
	$(UV) pip install --python $(PYTHON) --python-platform aarch64-manylinux_2_28 --no-deps \
		--target $(@D) onnxruntime

# Unlike pip, uv can resolve to the lowest versions that pyproject.toml allows.
build/uv:
	$(PYTHON) -m pip install --quiet --root-user-action ignore --target $@ uv

$(ORT_HEADERS):
	$(CONDA) --prefix $(abspath build/onnxruntime) --no-deps "onnxruntime-cpp=1.24.2=*_cpu"

tests/programs/node_modules: tests/programs/package.json
	cd tests/programs && npm install --no-audit --no-fund --no-package-lock
	touch $@
