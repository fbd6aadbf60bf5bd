#pragma once

#include <cstddef>

namespace plancha {

// backends/cpu/schedule.py has the meanings and the defaults.
struct Schedule {
  int tile_tokens;
  size_t block_bytes;
  int tasks_per_thread;
  int prefetch_bytes;
  int streams;
  int unpack_tokens;
  int barrier_columns;
};

}  // namespace plancha
