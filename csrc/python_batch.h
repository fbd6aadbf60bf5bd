// Reading a step's batch from the Python objects of backends/batch.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "runtime/batch.h"

namespace nb = nanobind;

namespace plancha {

template <class Value, size_t Dimensions>
using Array = nb::ndarray<Value, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class Value>
Value field(nb::handle object, const char* name) {
  return nb::cast<Value>(object.attr(name));
}

// Borrows from immutable bytes, which the batch keeps alive.
template <class Value>
std::span<const Value> packed_field(nb::handle object, const char* name) {
  const auto bytes = field<nb::bytes>(object, name);
  return {static_cast<const Value*>(bytes.data()), bytes.size() / sizeof(Value)};
}

inline Sampling read_sampling(nb::handle sampling) {
  return {.temperature = field<float>(sampling, "temperature"),
          .top_p = field<float>(sampling, "top_p"),
          .min_p = field<float>(sampling, "min_p"),
          .top_k = field<int>(sampling, "top_k"),
          .repetition_penalty = field<float>(sampling, "repetition_penalty"),
          .frequency_penalty = field<float>(sampling, "frequency_penalty"),
          .presence_penalty = field<float>(sampling, "presence_penalty"),
          .seed = field<uint64_t>(sampling, "seed"),
          .logit_bias = packed_field<Bias>(sampling, "logit_bias"),
          .only = packed_field<int>(sampling, "only")};
}

inline LogitsRequest read_logits_request(nb::handle wanted) {
  const nb::object sampling = wanted.attr("sampling");
  const auto allowed = field<nb::bytes>(wanted, "allowed");
  const auto* bits = static_cast<const uint8_t*>(allowed.data());
  return {.row = field<int>(wanted, "row"),
          .sampling = sampling.is_none() ? std::nullopt : std::optional(read_sampling(sampling)),
          .token = field<int>(wanted, "token"),
          .logprobs = field<std::optional<int>>(wanted, "logprobs"),
          .allowed = {bits, bits + allowed.size()},
          .banned = field<std::vector<int>>(wanted, "banned"),
          .prompt = packed_field<int>(wanted, "prompt"),
          .output = packed_field<TokenCount>(wanted, "output"),
          .named = field<std::vector<int>>(wanted, "named"),
          .grouped_from = field<int>(wanted, "grouped_from")};
}

// An Adapter that keeps its arrays alive.
struct BoundAdapter {
  using Matrices = std::optional<std::pair<Array<const float, 2>, Array<const float, 2>>>;

  explicit BoundAdapter(std::vector<Matrices> layers) : borrowed(std::move(layers)) {
    for (const Matrices& matrices : borrowed) {
      LowRank& update = adapter.emplace_back();
      if (!matrices) continue;
      const auto& [down, up] = *matrices;
      require(down.shape(0) == up.shape(0), "an adapter's matrices differ in rank");
      update = {down.data(), up.data(), int(down.shape(0)), int(down.shape(1)), int(up.shape(1))};
    }
  }

  std::vector<Matrices> borrowed;
  Adapter adapter;
};

inline Retention read_retention(nb::handle retention) {
  if (retention.is_none()) return {};
  return {.prompt = field<int>(retention, "prompt"),
          .recent = field<int>(retention, "recent"),
          .chosen = field<int>(retention, "chosen"),
          .share = field<double>(retention, "share"),
          .margin = field<float>(retention, "margin")};
}

inline StateChunk read_state(nb::handle state, Range rows, int start) {
  StateChunk chunk{rows, field<int>(state, "drafts"), start == 0,
                   field<std::vector<int>>(state, "pages")};
  for (auto& [end, pages] :
       field<std::vector<std::pair<int, std::vector<int>>>>(state, "checkpoints")) {
    require(end > start && start >= 0, "a checkpoint is out of place");
    chunk.checkpoints.push_back({end - start, std::move(pages)});
  }
  return chunk;
}

// The tokens borrow the given rows, which the batch keeps alive.
inline void read_media(nb::handle media, std::span<Token> tokens) {
  for (nb::handle span : media.attr("spans")) {
    const auto rows = nb::cast<Array<const float, 2>>(span.attr("rows"), false);
    const int first = field<int>(span, "first"), count = int(rows.shape(0));
    const bool is_two_way = field<bool>(span, "is_two_way");
    require(first >= 0 && first + rows.shape(0) <= tokens.size(), "a span lies outside its chunk");
    for (int row = 0; row < count; ++row) {
      tokens[first + row].given = {&rows(row, 0), int(rows.shape(1))};
      tokens[first + row].ahead = is_two_way ? count - 1 - row : 0;
    }
  }
  if (const auto shifts = field<std::optional<Array<const int32_t, 2>>>(media, "shifts")) {
    require(shifts->shape(0) == tokens.size() && shifts->shape(1) == 3, "shifts have a bad shape");
    for (size_t row = 0; row < tokens.size(); ++row)
      std::copy_n(&(*shifts)(row, 0), 3, tokens[row].shifts.data());
  }
}

inline Batch read_batch(nb::handle source) {
  Batch batch;
  for (nb::handle chunk : source.attr("chunks")) {
    const int sequence = int(batch.retentions.size());
    const int start = field<int>(chunk, "start"), first_row = int(batch.tokens.size());
    const int second_text = field<int>(chunk, "second_text");
    int64_t position = start;
    for (int id : field<std::vector<int>>(chunk, "tokens")) {
      batch.tokens.push_back({id, int(position), sequence, second_text && position >= second_text});
      ++position;
    }
    if (const nb::object state = chunk.attr("state"); !state.is_none())
      batch.states.push_back(read_state(state, {first_row, int(batch.tokens.size())}, start));
    if (const nb::object media = chunk.attr("media"); !media.is_none()) {
      read_media(media, std::span(batch.tokens).subspan(first_row));
      if (const nb::object memory = media.attr("memory"); !memory.is_none())
        batch.memories.push_back(
            {field<std::vector<int>>(memory, "pages"), field<int>(memory, "tokens")});
    }
    auto tables = field<std::vector<std::vector<int>>>(chunk, "page_tables");
    if (sequence == 0) batch.groups = int(tables.size());
    require(batch.groups > 0 && int(tables.size()) == batch.groups,
            "a layer group has no page table");
    std::ranges::move(tables, std::back_inserter(batch.page_tables));
    const auto* bound = field<const BoundAdapter*>(chunk, "adapter");
    batch.adapters.push_back(bound ? &bound->adapter : nullptr);
    batch.retentions.push_back(read_retention(chunk.attr("retention")));
  }
  if (std::ranges::none_of(batch.adapters, std::identity())) batch.adapters.clear();
  for (nb::handle wanted : source.attr("logits_requests")) {
    LogitsRequest request = read_logits_request(wanted);
    const int rows = field<int>(wanted, "rows");
    require(rows > 0 && request.row >= 0 && request.row <= int(batch.tokens.size()) - rows,
            "a logits request has no token");
    for (const int last = request.row + rows - 1; request.row < last; ++request.row)
      batch.logits_requests.push_back(request);
    batch.logits_requests.push_back(std::move(request));
  }
  batch.page_copies = field<std::vector<std::pair<int, int>>>(source, "page_copies");
  return batch;
}

}  // namespace plancha
