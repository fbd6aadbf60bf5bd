#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace plancha {

// Turns kPanel rows of `blocks` blocks into a panel, as kernels/formats.h describes it.
// A block is its fields end to end, and each is given as its elements' size and number.
void interleave(const uint8_t* rows, size_t blocks, std::span<const std::pair<int, int>> fields,
                uint8_t* panel);

}  // namespace plancha
