#include "runtime/head_projections.h"

#include <algorithm>

#include "runtime/batch.h"

namespace plancha {

void HeadProjector::admit(const HeadProjections& layer, Rows x, Rows out, int max_tokens) {
  const int heads = int(layer.matrices.size()), columns = padded(layer.columns);
  require(heads > 0 && x.width % heads == 0 && out.width % heads == 0 &&
              layer.columns <= std::min(x.width / heads, kMaxHeadDim),
          "the heads do not fit their input");
  const WeightFormat* format = layer.matrices[0].format;
  for (const PackedMatrix& each : layer.matrices)
    require(
        each.format == format && each.rows == out.width / heads && each.matrix.columns == columns,
        "the heads differ in shape or format");
  packed_.reserve(heads * PackedInput::size(*format, columns, max_tokens));
  results_.reserve(size_t(heads) * max_tokens * padded(out.width / heads));
}

void HeadProjector::run(const HeadProjections& layer, int tokens, Rows x, Rows out) {
  const int heads = int(layer.matrices.size()), columns = padded(layer.columns);
  const WeightFormat& format = *layer.matrices[0].format;
  const Rows results{results_.data(), out.width / heads};
  products_.resize(heads);
  matmuls_.clear();
  for (int head = 0; head < heads; ++head) {
    const Rows own{results[head * tokens], results.width};
    std::byte* packed = packed_.data() + head * PackedInput::size(format, columns, tokens);
    products_[head] = {layer.matrices[head].matrix, nullptr, Finish::kStore, {}, {}, own};
    matmuls_.push_back({{format, columns, tokens, packed, schedule_}, {&products_[head], 1}});
  }
  pool_.run(tokens, [&](int token, int) {
    float input[kMaxHeadDim] = {};
    for (int head = 0; head < heads; ++head) {
      std::copy_n(x[token] + (head + 1) * (x.width / heads) - layer.columns, layer.columns, input);
      matmuls_[head].input.pack(input, token);
    }
  });
  run_matmuls(matmuls_, schedule_, pool_);
  pool_.run(tokens, [&](int token, int) {
    for (int head = 0; head < heads; ++head)
      std::copy_n(results[head * tokens + token], results.width, out[token] + head * results.width);
  });
}

}  // namespace plancha
