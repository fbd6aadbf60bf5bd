#!/usr/bin/env bash
# Counts the Arm instructions in each 1,024 multiply-adds, for Plancha and llama.cpp, under qemu.
# Usage: count.sh PEERS    after get_peers.sh. It needs g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
peers=$(realpath "${1:?name the folder of get_peers.sh}")
source=$(dirname "$0")
build=$source/../../build/products

cmake -S "$source" -B "$build" -G Ninja -D CMAKE_BUILD_TYPE=Release \
  -D CMAKE_SYSTEM_NAME=Linux -D CMAKE_SYSTEM_PROCESSOR=aarch64 -D CMAKE_EXE_LINKER_FLAGS=-static \
  -D CMAKE_C_COMPILER=aarch64-linux-gnu-gcc -D CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -D GGML="$(echo "$peers"/llama_cpp_python-*/vendor/llama.cpp/ggml)" \
  -D{BUILD_SHARED_LIBS,GGML_NATIVE,GGML_OPENMP}=OFF -D GGML_CPU_ARM_ARCH=armv8.2-a+dotprod+i8mm >&2
cmake --build "$build" --target products >&2

# qemu logs a line for each instruction, which ends with the name of its function.
qemu-aarch64 -cpu max -singlestep -d exec,nochain "$build/products" 2>&1 >"$build/names" |
  awk '/ mark$/ { if (start) print NR - start; start = start ? 0 : NR }' >"$build/counts"
paste "$build/names" "$build/counts" | awk '{ printf "%s %-4s %-10s %4.0f\n", $1, $2, $3, 1024 * $5 / $4 }'
