# Plancha's kernels and llama.cpp's in one program. GGML names the folder of the latter.
cmake_minimum_required(VERSION 3.20)
project(products LANGUAGES C CXX)

include(../../csrc/defaults.cmake)
add_subdirectory(../../csrc core)
add_subdirectory(${GGML} ggml)
add_executable(products products.cpp)
target_link_libraries(products PRIVATE plancha_core ggml-cpu ggml-base)
