// The ops of a Program that look tokens up in tables.
#include <algorithm>

#include "runtime/program.h"

namespace plancha {

// A row's weights are decoded one at a time, from all over its panel.
constexpr int kLookUpCost = 16;

void Program::look_up(PackedMatrix table, int Token::* index, float scale, Rows out) {
  require(table.matrix.columns == padded(out.width), "the embedding has the wrong width");
  const RowPieces pieces = {
      .width = out.width, .columns = kPanel, .out = out.data, .cost = kLookUpCost};
  unfused_.emplace_back(pieces, [=](const Step& step, int row, Range own) {
    table.format->read_row(table.matrix, step.batch.tokens[row].*index,
                           {own.begin, padded(own.end)}, out[row]);
    for (int column = own.begin; column < own.end; ++column) out[row][column] *= scale;
  });
}

void Program::embed(PackedMatrix table, float scale, Rows out) {
  require(!is_embedded_ || vocabulary_ == table.rows, "the embeddings differ in their tokens");
  vocabulary_ = table.rows, is_embedded_ = true;
  look_up(table, &Token::id, scale, out);
}

void Program::embed_positions(PackedMatrix table, Rows out) {
  positions_ = std::min(positions_, table.rows);
  look_up(table, &Token::position, 1, out);
}

void Program::embed_segments(PackedMatrix table, Rows out) {
  require(table.matrix.columns == padded(out.width), "the embedding has the wrong width");
  // There are only two rows, and reading one from its panel is slow.
  std::vector<float> rows(2 * size_t(table.matrix.columns));
  for (int segment : {0, 1})
    table.format->read_row(table.matrix, std::min(segment, table.rows - 1),
                           {0, table.matrix.columns},
                           &rows[size_t(segment) * table.matrix.columns]);
  unfused_.push_back([=](const Step& step, int row) {
    std::copy_n(&rows[step.batch.tokens[row].segment ? table.matrix.columns : 0], out.width,
                out[row]);
  });
}

void Program::token_numbers(Rows out) {
  unfused_.push_back([=](const Step& step, int row) {
    std::fill_n(out[row], out.width, float(step.batch.tokens[row].id + 1));
  });
}

void Program::embed_ngrams(Rows history, PackedMatrix table, int columns, const NgramHash& hashing,
                           Rows out) {
  require(table.matrix.columns == padded(columns) && columns <= kMaxHeadDim &&
              size_t(out.width) == hashing.heads.size() * columns && out.data != history.data &&
              size_t(history.width) == hashing.multipliers.size() && history.width <= kMaxTaps,
          "the n-grams do not fit their table");
  for (const auto& [length, size, offset] : hashing.heads)
    require(length > 0 && length <= history.width && size > 0 && offset >= 0 &&
                offset <= table.rows - size,
            "an n-gram lies outside its table");
  unfused_.push_back([=](const Step&, int row) {
    uint64_t hashes[kMaxTaps], hash = 0;
    bool is_cut = false;
    for (int back = 0; back < history.width; ++back) {
      const float number = history[row][back];
      const int token = number >= 1 && number <= kMaxSize ? int(number) - 1 : hashing.separator;
      is_cut |= back > 0 && token == hashing.separator;
      hash ^= uint64_t(is_cut ? hashing.separator : token) * hashing.multipliers[back];
      hashes[back] = hash;
    }
    alignas(64) float padded_row[kMaxHeadDim];
    float* to = out[row];
    for (const auto& [length, size, offset] : hashing.heads) {
      table.format->read_row(table.matrix, offset + int(hashes[length - 1] % size),
                             {0, table.matrix.columns}, padded_row);
      to = std::copy_n(padded_row, columns, to);
    }
  });
}

}  // namespace plancha
