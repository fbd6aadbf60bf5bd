cmake_minimum_required(VERSION 3.20)
project(plancha LANGUAGES CXX)

include(csrc/defaults.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)

# The copy in the build folder keeps its symbols, so that a profile of it names the kernels.
nanobind_add_module(_native NOMINSIZE NOSTRIP csrc/bindings.cpp)
target_link_libraries(_native PRIVATE plancha_core)
install(TARGETS _native LIBRARY DESTINATION plancha)
