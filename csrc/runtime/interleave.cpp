#include "runtime/interleave.h"

#include <cstring>

#include "kernels/api.h"

namespace plancha {
namespace {

using Words = uint32_t __attribute__((vector_size(16)));

template <int Size>
void gather(const uint8_t* from, size_t row_bytes, uint8_t* out) {
  for (int row = 0; row < kPanel; ++row)
    std::memcpy(out + row * Size, from + row * row_bytes, Size);
}

// As gather<4> does, for four elements at once. Nearly all of a model's bytes go this way.
void gather_four_words(const uint8_t* from, size_t row_bytes, uint8_t* out) {
  for (int row = 0; row < kPanel; row += 4) {
    Words rows[4];
    for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], from + (row + i) * row_bytes, sizeof(Words));
    const auto low = [](Words a, Words b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
    const auto high = [](Words a, Words b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
    const Words mixed[] = {low(rows[0], rows[2]), low(rows[1], rows[3]), high(rows[0], rows[2]),
                           high(rows[1], rows[3])};
    const Words columns[] = {low(mixed[0], mixed[1]), high(mixed[0], mixed[1]),
                             low(mixed[2], mixed[3]), high(mixed[2], mixed[3])};
    for (int i = 0; i < 4; ++i)
      std::memcpy(out + 4 * (i * kPanel + row), &columns[i], sizeof(Words));
  }
}

}  // namespace

void interleave(const uint8_t* rows, size_t blocks, std::span<const std::pair<int, int>> fields,
                uint8_t* panel) {
  size_t row_bytes = 0;
  for (const auto& [size, count] : fields) row_bytes += blocks * size * count;
  for (size_t at = 0; at < row_bytes;) {
    for (const auto& [size, count] : fields) {
      const size_t end = at + size_t(size) * count;
      for (; size == 4 && at + sizeof(Words) <= end; at += sizeof(Words))
        gather_four_words(rows + at, row_bytes, panel + at * kPanel);
      const auto one = size == 4 ? gather<4> : size == 2 ? gather<2> : gather<1>;
      for (; at < end; at += size) one(rows + at, row_bytes, panel + at * kPanel);
    }
  }
}

}  // namespace plancha
