# The kernels as a library with no Python in it.
option(PACELINE_STRICT "Fail on a compiler warning" OFF)
set(PACELINE_WARNINGS -Wall -Wextra $<$<BOOL:${PACELINE_STRICT}>:-Werror> CACHE INTERNAL "")

find_package(Threads REQUIRED)
add_library(kernels STATIC
  cache.cpp decoder.cpp dispatch.cpp embedding.cpp encoder.cpp model.cpp pool.cpp sampler.cpp
  workspace.cpp
  blocks/feed_forward.cpp blocks/paged_attention.cpp blocks/per_layer_inputs.cpp
  blocks/pooling.cpp blocks/recurrence.cpp blocks/routing.cpp isa/portable.cpp
  weights/feedback.cpp weights/ggml.cpp weights/input_samples.cpp weights/rounding.cpp
  weights/superblock.cpp)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(kernels PUBLIC cxx_std_17)
target_link_libraries(kernels PUBLIC Threads::Threads)

# If the compiler chose where to fuse a multiply and an add, two tile sizes could round differently.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno ${PACELINE_WARNINGS})

# Only these files may use newer instructions, and dispatch.cpp decides which of them runs.
function(add_instruction_set name)
  target_sources(kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx_vnni ${avx2} -mavxvnni)
  add_instruction_set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()
