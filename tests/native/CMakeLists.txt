# The kernels and runtime without Python, so that they can be cross-compiled or sanitised.
cmake_minimum_required(VERSION 3.20)
project(plancha_check LANGUAGES CXX)

include(../../csrc/defaults.cmake)
add_subdirectory(../../csrc core)
add_executable(check check.cpp)
target_link_libraries(check PRIVATE plancha_core)
add_executable(fuzz fuzz.cpp)
target_link_libraries(fuzz PRIVATE plancha_core)

# Instruction sets that this CPU may lack, rebuilt on SIMDe's emulation of them.
if(EMULATE_X86)
  # Optimising them would take far longer than running them.
  set(emulated -O0 -I${CMAKE_CURRENT_SOURCE_DIR}/simde -mavx2 -mfma -mf16c -Wno-psabi -w)
  add_kernels(emulated_avxvnni avx2 ${emulated} -DPLANCHA_VNNI)
  add_kernels(emulated_avx512 avx512 ${emulated})
  add_kernels(emulated_avx512vnni avx512 ${emulated} -DPLANCHA_VNNI)
  target_compile_definitions(check PRIVATE EMULATE_X86)
endif()
