# Cross-compiles with the ziglang package, which carries each platform's C and C++ libraries.
# ZIG_TARGET is a triple such as x86_64-windows-gnu.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_TARGET)
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "${ZIG_TARGET}")
if(ZIG_TARGET MATCHES "-windows")
  set(CMAKE_SYSTEM_NAME Windows)
elseif(ZIG_TARGET MATCHES "-macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  # CMake wants these two of Apple's, and uses neither.
  set(CMAKE_INSTALL_NAME_TOOL true)
  set(CMAKE_OSX_SYSROOT "")
  set(CMAKE_INSTALL_NAME_DIR @rpath)
  set(CMAKE_BUILD_WITH_INSTALL_NAME_DIR ON)
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()
set(CMAKE_CXX_COMPILER python-zig c++ -target ${ZIG_TARGET})
set(ONNXSEQ_DOTPROD -mcpu=baseline+v8_2a+dotprod CACHE STRING "As zig spells it")
set(CMAKE_SHARED_LINKER_FLAGS_INIT -s)
