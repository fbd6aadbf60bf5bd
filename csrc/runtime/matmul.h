#pragma once

#include <span>

#include "kernels/api.h"
#include "runtime/profile.h"
#include "runtime/schedule.h"
#include "runtime/thread_pool.h"

namespace plancha {

struct PackedMatrix {
  const WeightFormat* format;
  Matrix matrix;
  int rows;
};

// Some tokens' rows, packed for one weight format.
struct PackedInput {
  PackedInput(const WeightFormat& format, int columns, int tokens, std::byte* bytes,
              const Schedule& schedule);

  static size_t size(const WeightFormat& format, int columns, int tokens) {
    return size_t(tokens) * (columns / kPanel) * format.packed_group_bytes;
  }
  void pack(const float* row, int token) const { pack(row, token, {0, columns}); }
  // Only the groups that start among these columns.
  void pack(const float* row, int token, Range own) const {
    const Range groups = {ceil_div(own.begin, kPanel), ceil_div(own.end, kPanel)};
    format->pack(row, columns, groups, token, tiling, bytes);
  }
  // Takes a token that another input of the same format has packed.
  void copy(const PackedInput& from, int from_token, int token) const;

  const WeightFormat* format;
  int columns, tokens;
  std::byte* bytes;
  Tiling tiling;
};

// Products of one input with matrices of one shape. They are cut alike and run in order, so one may
// finish with the output of the one before.
struct Matmul {
  PackedInput input;
  std::span<const Product> products;
};

inline Work matmul_work(const WeightFormat& format, double outputs, int inputs, double tokens) {
  return {outputs * ceil_div(inputs, format.block_columns) * format.block_bytes,
          outputs * inputs * tokens, format.is_integer};
}

// Computes them all as one job.
void run_matmuls(std::span<const Matmul> matmuls, const Schedule& schedule, ThreadPool& pool);

}  // namespace plancha
