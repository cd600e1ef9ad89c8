cmake_minimum_required(VERSION 3.18)
project(onnxseq LANGUAGES NONE)

option(ONNXSEQ_WERROR "Treat compiler warnings as errors" OFF)
option(ONNXSEQ_EMULATE_AVX512 "For tests: run the AVX-512 tiling on the baseline instructions" OFF)

# Without a compiler the package still installs. It runs portable, and reports this reason.
function(skip_library reason)
  message(WARNING "onnxseq: the native library is not built: ${reason}")
  file(WRITE "${CMAKE_BINARY_DIR}/not-built.txt" "${reason}\n")
  install(FILES "${CMAKE_BINARY_DIR}/not-built.txt" DESTINATION onnxseq/lib)
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_library("no working C++ compiler was found when onnxseq was installed")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  skip_library("the kernels need GCC or Clang, and the install found ${CMAKE_CXX_COMPILER_ID}")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
if(ONNXSEQ_WERROR)
  add_compile_options(-Werror)
endif()

add_library(onnxseq SHARED
  kernels/dispatch.cpp kernels/matrix.cpp kernels/plan.cpp kernels/rnn.cpp
  kernels/rnn_weights.cpp kernels/schedule.cpp
  ort/boundary.cpp ort/library.cpp ort/plan_op.cpp ort/rnn_inputs.cpp ort/rnn_op.cpp)
find_package(Threads REQUIRED)
target_link_libraries(onnxseq PRIVATE Threads::Threads)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # onnxruntime unloads a library with the last session, while its threads still own our scratch.
  target_link_options(onnxseq PRIVATE "LINKER:-z,nodelete")
endif()

function(add_microkernels isa lanes registers)
  add_library(microkernels_${isa} OBJECT kernels/microkernels.cpp)
  target_compile_definitions(microkernels_${isa} PRIVATE
    ONNXSEQ_ISA=${isa} ONNXSEQ_LANES=${lanes} ONNXSEQ_REGISTERS=${registers})
  target_compile_options(microkernels_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(onnxseq PRIVATE microkernels_${isa})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ONNXSEQ_X86)
if(ONNXSEQ_X86)
  add_microkernels(baseline 4 16)
  add_microkernels(avx2 8 16 -mavx2 -mfma)
  if(ONNXSEQ_EMULATE_AVX512)
    add_microkernels(avx512 16 32 -Wno-psabi)
    target_compile_definitions(onnxseq PRIVATE ONNXSEQ_EMULATE_AVX512)
  else()
    add_microkernels(avx512 16 32 -mavx512f -mfma)
  endif()
else()
  add_microkernels(baseline 4 32)
endif()

install(TARGETS onnxseq LIBRARY DESTINATION onnxseq/lib RUNTIME DESTINATION onnxseq/lib)
