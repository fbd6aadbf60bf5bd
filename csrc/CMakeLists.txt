# The kernels and their runtime, as a library that knows nothing of Python.
find_package(Threads REQUIRED)

add_library(plancha_options INTERFACE)
target_include_directories(plancha_options INTERFACE .)
target_compile_features(plancha_options INTERFACE cxx_std_20)
# Without contraction, only the multiply-adds that the source spells out are fused, so a loop's
# body and its tail round alike. Batch invariance depends on it.
target_compile_options(plancha_options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)

add_library(plancha_core STATIC
  runtime/adapters.cpp
  runtime/affinity.cpp
  runtime/attention.cpp
  runtime/bidirectional.cpp
  runtime/ceilings.cpp
  runtime/dispatch.cpp
  runtime/experts.cpp
  runtime/fetcher.cpp
  runtime/head_projections.cpp
  runtime/heavy_hitters.cpp
  runtime/indexer.cpp
  runtime/interleave.cpp
  runtime/layer_cache.cpp
  runtime/matmul.cpp
  runtime/program.cpp
  runtime/program_attention.cpp
  runtime/program_drafts.cpp
  runtime/program_embeddings.cpp
  runtime/program_media.cpp
  runtime/program_recurrent.cpp
  runtime/recurrent.cpp
  runtime/routing.cpp
  runtime/row_jobs.cpp
  runtime/sampler.cpp
  runtime/scale_search.cpp
  runtime/sweep.cpp
  runtime/thread_pool.cpp)
target_link_libraries(plancha_core PUBLIC plancha_options Threads::Threads)

function(add_kernels name header)
  add_library(kernels_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/kernels.cpp)
  target_link_libraries(kernels_${name} PRIVATE plancha_options)
  target_compile_definitions(kernels_${name} PRIVATE
    PLANCHA_ISA=${name} PLANCHA_ISA_NAME="${name}" PLANCHA_ISA_HEADER="simd/${header}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC otherwise regroups a tile's integer sums, and then runs out of registers. Allotting
    # them loop by loop, it spills a sum of a float tile. On Arm it also hoists loads before it
    # allots them, which adds a quarter to a tile. The warnings are about its AVX-512 header.
    target_compile_options(kernels_${name} PRIVATE
      -fno-tree-reassoc -fno-tree-ter -fira-region=one -fno-schedule-insns
      -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  target_sources(plancha_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

# Oldest first: of an inline function that several share, the linker keeps the first copy.
add_kernels(portable portable)
if(processor MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_kernels(avx2 avx2 ${avx2})
  add_kernels(avxvnni avx2 ${avx2} -mavxvnni -DPLANCHA_VNNI)
  add_kernels(avx512 avx512 ${avx512})
  add_kernels(avx512vnni avx512 ${avx512} -mavx512vnni -DPLANCHA_VNNI)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon neon -march=armv8.2-a+dotprod)
  add_kernels(i8mm neon -march=armv8.2-a+dotprod+i8mm -DPLANCHA_I8MM)
endif()
