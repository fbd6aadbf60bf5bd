#pragma once

#include <string_view>
#include <vector>

#include "kernels/api.h"

namespace plancha {

// The instruction sets that both this build and this CPU have, fastest first.
std::vector<const Kernels*> usable_kernels();

const Kernels& find_kernels(std::string_view instruction_set);
const WeightFormat& find_format(const Kernels& kernels, std::string_view name);
const KvFormat& find_kv_format(const Kernels& kernels, std::string_view name);
const RowOp& find_row_op(const Kernels& kernels, std::string_view name);

}  // namespace plancha
