# The library holds no Python, so one wheel serves a platform, and one machine can build them all.
PLATFORMS := manylinux_2_28_x86_64 manylinux_2_28_aarch64 win_amd64 macosx_14_0_arm64
# As old as onnxruntime's own wheels allow.
TARGET_manylinux_2_28_x86_64 := x86_64-linux-gnu.2.28
TARGET_manylinux_2_28_aarch64 := aarch64-linux-gnu.2.28
TARGET_win_amd64 := x86_64-windows-gnu
TARGET_macosx_14_0_arm64 := aarch64-macos.14.0
TOOLS := build/wheel-tools
PACKAGE := pyproject.toml README.md $(NATIVE) $(shell find onnxseq -name '*.py')

.PHONY: wheels
wheels: $(PLATFORMS:%=build/wheels/%/.built)

$(TOOLS)/bin/zig: | build/uv
	$(UV) venv --clear --python $(PYTHON) $(TOOLS)
	$(UV) pip install --python $(TOOLS) --group wheels
	ln -s $$($(TOOLS)/bin/python -c 'import ziglang; print(*ziglang.__path__)')/zig $@

build/wheels/%/.built: $(PACKAGE) | $(TOOLS)/bin/zig
	rm -f dist/*-$*.whl
	PATH="$(abspath $(TOOLS))/bin:$$PATH" build/uv/bin/uv build --wheel --python $(TOOLS) --no-build-isolation \
		-C build-dir=$(@D) -C wheel.tags=py3-none-$* -C cmake.toolchain-file=$(abspath native/zig.cmake) \
		-C cmake.define.ZIG_TARGET=$(TARGET_$*) -C cmake.define.ONNXSEQ_WERROR=ON \
		-C cmake.define.ONNXSEQ_REQUIRED=ON -C install.strip=false
	$(if $(findstring linux,$*),$(TOOLS)/bin/auditwheel show dist/*-$*.whl | tr '\n' ' ' \
		| grep -E 'consistent with the following platform tag: +"manylinux_2_([0-9]|1[0-9]|2[0-8])_' >/dev/null)
	touch $@
