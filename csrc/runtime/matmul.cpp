#include "runtime/matmul.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace plancha {
namespace {

// Unpacking a panel costs about as much as two or three tokens do.
constexpr int kFewestUnpackedTokens = 96;
// A task that is taken from another thread starts with nothing fetched ahead, so one that is bound
// by memory should be many times as long as the lead.
constexpr int kLeadsInATask = 16, kFewestTasksPerThread = 4;

int panels_of(const Matmul& matmul) { return padded(matmul.products[0].out.width) / kPanel; }

double bytes_of(const Matmul& matmul) {
  const double outputs = double(panels_of(matmul)) * kPanel * matmul.products.size();
  return matmul_work(*matmul.input.format, outputs, matmul.input.columns, 0).bytes;
}

// Roughly in tokens times weights. Fetching a weight takes as long as a few tokens' products.
double cost_of(const Matmul& matmul) {
  return double(matmul.input.tokens + 3) * matmul.input.columns * panels_of(matmul) *
         matmul.products.size();
}

// Every panel passes over a block of packed tokens, which should stay in the cache.
int token_blocks_of(const PackedInput& input, const Schedule& schedule) {
  const size_t bytes = PackedInput::size(*input.format, input.columns, input.tokens);
  int blocks = int(std::min<size_t>(bytes / schedule.block_bytes + 1, input.tiling.tiles));
  if (input.tiling.unpacks) blocks = std::min(blocks, input.tokens / kFewestUnpackedTokens);
  return std::max(blocks, ceil_div(input.tiling.tiles, kMaxBlockTiles));
}

// A task takes a panel from each stream. Of the counts that share the work out best, the largest.
int streams_for(int panels, int threads, int most) {
  const auto busiest = [&](int streams) {
    return ceil_div(ceil_div(panels, streams), threads) * streams;
  };
  int best = most;
  for (int streams = most - 1; streams > 0; --streams)
    if (busiest(streams) * 1.02 < busiest(best)) best = streams;
  return best;
}

// The tasks of the panels that one matmul has on one NUMA node: [token block][row block].
struct Part {
  const Matmul* matmul;
  Range panels;
  int distance;  // between streams
  int token_blocks, row_blocks;
  int first_task;
};

}  // namespace

PackedInput::PackedInput(const WeightFormat& format, int columns, int tokens, std::byte* bytes,
                         const Schedule& schedule)
    : format(&format), columns(columns), tokens(tokens), bytes(bytes) {
  const bool unpacks = format.max_unpacked_tile_tokens && tokens > format.max_tile_tokens &&
                       tokens >= schedule.unpack_tokens;
  const int most = unpacks ? format.max_unpacked_tile_tokens : format.max_tile_tokens;
  const int tiles = ceil_div(tokens, std::min(most, schedule.tile_tokens));
  tiling = {tiles, tokens / tiles, tokens % tiles, unpacks};
}

void PackedInput::copy(const PackedInput& from, int from_token, int token) const {
  const size_t group_bytes = format->packed_group_bytes;
  const auto locate = [&](const PackedInput& input, int index) {
    const int tile = input.tiling.tile_of(index), first = input.tiling.first_of(tile);
    return std::pair(input.bytes + size(*format, columns, first) + (index - first) * group_bytes,
                     (input.tiling.first_of(tile + 1) - first) * group_bytes);
  };
  const auto [source, source_stride] = locate(from, from_token);
  const auto [target, stride] = locate(*this, token);
  for (int group = 0; group < columns / kPanel; ++group)
    std::memcpy(target + group * stride, source + group * source_stride, group_bytes);
}

void run_matmuls(std::span<const Matmul> matmuls, const Schedule& schedule, ThreadPool& pool) {
  double total = 0;
  for (const Matmul& matmul : matmuls) total += cost_of(matmul);
  // In the order of the threads, so that each starts on weights in its own node's memory.
  std::vector<Part> parts;
  parts.reserve(matmuls.size() * pool.nodes());
  int tasks = 0;
  for (int node = 0; node < pool.nodes(); ++node) {
    for (const Matmul& matmul : matmuls) {
      const Range panels = share_of(panels_of(matmul), node, pool.nodes());
      const int count = panels.end - panels.begin;
      if (count == 0) continue;
      const double threads = cost_of(matmul) / total * pool.size() / pool.nodes();
      // Floats have so little arithmetic for each byte that one stream already fills the queues.
      const int streams = matmul.input.tiling.streams() && matmul.input.format->is_integer
                              ? streams_for(count, int(std::ceil(threads)), schedule.streams)
                              : 1;
      const int distance = ceil_div(count, streams);
      const int token_blocks = token_blocks_of(matmul.input, schedule);
      double wanted = threads * schedule.tasks_per_thread;
      if (matmul.input.tiling.streams()) {
        const double leads = bytes_of(matmul) / pool.nodes() / (schedule.prefetch_bytes + 1);
        wanted = std::min(wanted, std::max(leads / kLeadsInATask, threads * kFewestTasksPerThread));
      }
      const int row_blocks = std::min(distance, int(wanted) + 1);
      parts.push_back({&matmul, panels, distance, token_blocks, row_blocks, tasks});
      tasks += token_blocks * row_blocks;
    }
  }

  pool.run(tasks, [&](int task, int) {
    const Part& part = std::ranges::upper_bound(parts, task, {}, &Part::first_task)[-1];
    const auto& [input, products] = *part.matmul;
    const int index = task - part.first_task;
    const Range tiles = share_of(input.tiling.tiles, index / part.row_blocks, part.token_blocks);
    const Range rows = share_of(part.distance, index % part.row_blocks, part.row_blocks);
    const Panels panels = {{part.panels.begin + rows.begin, part.panels.begin + rows.end},
                           part.distance,
                           part.panels.end};
    // Floats are one stream, which goes by faster than each of the schedule's several would.
    const bool is_faster = !input.format->is_integer && schedule.streams > 1;
    const int lead = schedule.prefetch_bytes * (is_faster ? 2 : 1);
    for (const Product& product : products)
      input.format->multiply(product, input.bytes, input.tiling, tiles, panels, lead);
  });
}

}  // namespace plancha
