# Builds check.cpp. See `make test-emulated` and `make test-sanitized`.
cmake_minimum_required(VERSION 3.18)
project(paceline_check LANGUAGES CXX)

option(PACELINE_SIMDE "Emulate the VNNI instruction sets on AVX2" OFF)

add_subdirectory(../../kernels kernels)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE kernels)
target_compile_options(check PRIVATE ${PACELINE_WARNINGS})

if(PACELINE_SIMDE)
  target_compile_definitions(check PRIVATE PACELINE_SIMDE)
  # Optimising the emulated tiles takes many minutes, far longer than running them as they are.
  set_source_files_properties(../../kernels/isa/avx_vnni.cpp ../../kernels/isa/avx512_vnni.cpp
    TARGET_DIRECTORY kernels PROPERTIES COMPILE_OPTIONS
    "-mavx2;-mfma;-mf16c;-O0;-Wno-psabi;-isystem${CMAKE_CURRENT_SOURCE_DIR}/simde")
endif()
