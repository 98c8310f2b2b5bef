cmake_minimum_required(VERSION 3.18)
project(paceline LANGUAGES CXX)

add_subdirectory(kernels)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS kernels/python/matrices.cpp kernels/python/module.cpp kernels/python/records.cpp NOMINSIZE)
target_link_libraries(_native PRIVATE kernels)
target_compile_options(_native PRIVATE ${PACELINE_WARNINGS})
install(TARGETS _native LIBRARY DESTINATION paceline)
