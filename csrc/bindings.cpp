// The module plancha._native. Every size is checked here or in Program, so that
// nothing Python passes can send a kernel out of bounds.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python_batch.h"
#include "runtime/ceilings.h"
#include "runtime/dispatch.h"
#include "runtime/interleave.h"
#include "runtime/program.h"
#include "runtime/scale_search.h"

namespace plancha {
namespace {

// The unpadded columns of an array with padded rows.
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Floats = Array<const float, 1>;
// The format's name, the numbers of rows and columns, and the panels.
using Weights = std::tuple<std::string_view, int, int, Array<const uint8_t, 2>>;
using LinearArguments = std::pair<Weights, std::optional<Floats>>;
using ActivationArguments = std::tuple<float, float, float, float, bool, bool>;
using ProjectionArguments =
    std::tuple<LinearArguments, Finish, ActivationArguments, std::optional<Buffer>, Buffer>;
// The format's name, the head's size, the layer group, the offset in a page, the mean keys and
// the centroids.
using CacheArguments = std::tuple<std::string_view, int, int, uint32_t, Floats, Floats>;
// Queries, keys and values; their cache; and the fields of an AttentionRule.
using CallArguments = std::tuple<Buffer, Buffer, Buffer, CacheArguments, float, int,
                                 std::optional<Floats>, bool, bool>;
// The fields of a Routing.
using RoutingArguments =
    std::tuple<int, bool, bool, float, int, int, std::optional<Floats>, std::optional<Floats>>;
using Tiles = nb::ndarray<const int32_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using NgramHeads = nb::ndarray<const int32_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using RecurrenceHeads = nb::ndarray<const float, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using Pages = Array<uint8_t, 2>;

Activation activation(const ActivationArguments& arguments) {
  return std::apply([](auto... fields) { return Activation{fields...}; }, arguments);
}

int positive(int size) {
  require(size > 0 && size <= kMaxSize, "sizes must be from 1 to 2^30");
  return size;
}

// A Program that keeps alive the arrays it borrows.
class BoundProgram : public Program {
 public:
  BoundProgram(std::string_view instruction_set, ThreadPool& threads, nb::handle schedule,
               int max_tokens, Pages pool, Pages slow_tier)
      : Program(find_kernels(instruction_set), threads, read_schedule(schedule),
                positive(max_tokens), page_pool(pool), page_pool(slow_tier)) {
    require(slow_tier.shape(0) == pool.shape(0), "the tiers differ in pages");
    keep(pool), keep(slow_tier);
  }

  Rows rows(const Buffer& buffer) {
    const Rows rows{keep(buffer), positive(int(buffer.shape(1)))};
    require(int(buffer.shape(0)) >= max_tokens() && buffer.stride(0) == padded(rows.width) &&
                buffer.stride(1) == 1,
            "a buffer has the wrong layout");
    return rows;
  }

  Rows optional_rows(const std::optional<Buffer>& buffer) {
    return buffer ? rows(*buffer) : Rows{};
  }

  // Each of the array's rows is one struct.
  template <class Struct, class Table>
  std::span<const Struct> structs(const Table& table) {
    return {reinterpret_cast<const Struct*>(keep(table)), table.shape(0)};
  }

  Routing routing(const RoutingArguments& arguments, size_t experts) {
    const auto& [chosen, normalise, is_sigmoid, epsilon, groups, chosen_groups, bias, scales] =
        arguments;
    return {chosen,
            normalise,
            is_sigmoid,
            epsilon,
            groups,
            chosen_groups,
            optional_floats(bias, experts),
            optional_floats(scales, experts)};
  }

  template <class Value>
  std::span<Value> span(const Array<Value, 1>& array) {
    return {keep(array), array.size()};
  }

  const float* optional_floats(const std::optional<Floats>& array, size_t size) {
    require(!array || array->size() == size, "a vector has the wrong size");
    return array ? keep(*array) : nullptr;
  }

  PackedMatrix matrix(const Weights& weights) {
    const auto& [name, rows, columns, panels] = weights;
    const WeightFormat& format = find_format(kernels(), name);
    const size_t blocks = ceil_div(positive(columns), format.block_columns);
    require(int(panels.shape(0)) == ceil_div(positive(rows), kPanel) &&
                panels.shape(1) == blocks * format.block_bytes * kPanel,
            "packed weights have the wrong size");
    return {&format, {reinterpret_cast<const std::byte*>(keep(panels)), padded(columns)}, rows};
  }

  Linear linear(const LinearArguments& arguments) {
    const PackedMatrix weights = matrix(arguments.first);
    return {weights, optional_floats(arguments.second, padded(weights.rows))};
  }

  std::vector<Linear> linears(const std::vector<LinearArguments>& arguments) {
    std::vector<Linear> layers;
    for (const LinearArguments& each : arguments) layers.push_back(linear(each));
    return layers;
  }

  Projection projection(const ProjectionArguments& arguments) {
    const auto& [layer, finish, shape, operand, out] = arguments;
    return {linear(layer), finish, activation(shape), optional_rows(operand), rows(out)};
  }

  void map_rows(std::string_view name, const std::vector<Buffer>& inputs, const Buffer& out,
                const std::vector<Floats>& weights, float number, int size) {
    RowCall call{{}, {}, number, size, rows(out)};
    require(inputs.size() <= std::size(call.inputs) && weights.size() <= std::size(call.weights),
            "a row-wise op has too many arguments");
    for (size_t i = 0; i < inputs.size(); ++i) call.inputs[i] = rows(inputs[i]);
    for (size_t i = 0; i < weights.size(); ++i)
      call.weights[i] = {keep(weights[i]), positive(int(weights[i].size()))};
    Program::map_rows(name, call);
  }

  CacheSpec cache_spec(const CacheArguments& arguments) {
    const auto& [format, head_dim, layer_group, offset, mean_keys, centroids] = arguments;
    return {&find_kv_format(kernels(), format),
            positive(head_dim),
            offset,
            span(mean_keys),
            span(centroids),
            layer_group};
  }

  AttentionCall attention(const CallArguments& arguments, const Buffer& out) {
    const auto& [queries, keys, values, where, scale, window, sinks, sees_spans, skips_first] =
        arguments;
    const CacheSpec found = cache_spec(where);
    const AttentionRule rule{scale, window,
                             optional_floats(sinks, queries.shape(1) / found.head_dim), sees_spans,
                             skips_first};
    return {rows(queries), rows(keys), rows(values), found, rule, rows(out)};
  }

 private:
  static PagePool page_pool(const Pages& pages) {
    return {reinterpret_cast<std::byte*>(pages.data()), int(pages.shape(0)), pages.shape(1)};
  }

  static Schedule read_schedule(nb::handle schedule) {
    return {.tile_tokens = positive(field<int>(schedule, "tile_tokens")),
            .block_bytes = size_t(positive(field<int>(schedule, "block_kib"))) << 10,
            .tasks_per_thread = positive(field<uint16_t>(schedule, "tasks_per_thread")),
            .prefetch_bytes = field<uint16_t>(schedule, "prefetch_bytes"),
            .streams = std::min(kMaxStreams, positive(field<int>(schedule, "streams"))),
            .unpack_tokens = positive(field<int>(schedule, "unpack_tokens")),
            .barrier_columns = field<uint16_t>(schedule, "barrier_columns")};
  }

  template <class... Traits>
  auto keep(const nb::ndarray<Traits...>& array) -> decltype(array.data()) {
    borrowed_.emplace_back(array);
    return array.data();
  }

  std::vector<nb::ndarray<nb::ro>> borrowed_;
};

nb::list run(BoundProgram& program, nb::handle source) {
  const Batch batch = read_batch(source);
  std::vector<Sample> results;
  {
    const nb::gil_scoped_release release;
    results = program.run(batch);
  }
  nb::list tuples;
  for (const Sample& sample : results)
    tuples.append(
        nb::make_tuple(sample.token, sample.logprob, sample.rank, sample.top, sample.named));
  return tuples;
}

auto profile(BoundProgram& program, nb::handle source) {
  std::vector<Timing> timings;
  program.run(read_batch(source), &timings);
  std::vector<std::tuple<std::string, double, double, double, bool>> tuples;
  for (const auto& [name, seconds, work] : timings)
    tuples.emplace_back(name, seconds, work.bytes, work.products, work.is_integer);
  return tuples;
}

std::vector<Placement> read_placements(nb::handle source) {
  std::vector<Placement> placements;
  for (nb::handle each : source) {
    placements.push_back({field<std::vector<int>>(each, "cpus"), field<int>(each, "node"),
                          field<float>(each, "speed")});
    require(placements.back().speed > 0 && placements.back().speed <= 1, "no such speed");
  }
  require(!placements.empty(), "there must be a thread");
  return placements;
}

void interleave_blocks(Array<const uint8_t, 3> rows, std::vector<std::pair<int, int>> fields,
                       Array<uint8_t, 2> out) {
  size_t block_bytes = 0;
  for (const auto& [size, count] : fields) {
    require((size == 1 || size == 2 || size == 4) && count > 0, "no such field");
    block_bytes += size_t(size) * count;
  }
  require(rows.shape(0) == out.shape(0) * kPanel && rows.shape(2) == block_bytes &&
              rows.size() == out.size(),
          "the shapes do not match");
  const nb::gil_scoped_release release;
  for (size_t panel = 0; panel < out.shape(0); ++panel)
    interleave(rows.data() + panel * out.shape(1), rows.shape(1), fields,
               out.data() + panel * out.shape(1));
}

auto ceilings(ThreadPool& pool, std::string_view instruction_set, Array<const uint8_t, 1> memory) {
  const ThreadPool::Turn turn(pool);
  const Ceilings found =
      measure_ceilings(find_kernels(instruction_set), pool,
                       reinterpret_cast<const std::byte*>(memory.data()), memory.size());
  return std::tuple(found.bytes, found.integer_products, found.float_products);
}

}  // namespace

NB_MODULE(_native, module) {
  using Self = BoundProgram&;
  using Layers = std::vector<LinearArguments>;
  nb::set_leak_warnings(false);  // a daemon thread may still hold a program at exit

  module.attr("PANEL") = kPanel;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("TILE_CHANNELS") = kTileChannels;
  module.attr("CENTROIDS") = kCentroids;
  module.attr("LEDGER_BYTES") = sizeof(HeavyHitters::Ledger);
  module.def("slab_bytes", [](std::string_view format, int head_dim) {
    require(head_dim > 0 && head_dim <= kMaxHeadDim, "heads may have at most 576 dimensions");
    return find_kv_format(find_kernels("portable"), format).token_bytes(head_dim) * kPageTokens;
  });
  module.def("kept_rows_bytes",
             [](int width) { return kept_row_bytes(positive(width)) * kPageTokens; });
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("search_q4_scales", [](Array<const float, 2> groups, Array<float, 1> scales) {
    require(groups.shape(1) == 32 && groups.shape(0) == scales.size(), "the shapes do not match");
    const nb::gil_scoped_release release;
    for (size_t i = 0; i < scales.size(); ++i) scales(i) = search_q4_scale(&groups(i, 0));
  });

  module.def("set_grids", [](Array<const uint32_t, 1> words) {
    require(words.size() == kGridWords, "the grids have the wrong size");
    std::copy_n(words.data(), kGridWords, grid_words);
  });
  module.def("interleave", interleave_blocks);
  module.def("place_memory", [](Array<uint8_t, 1> memory, std::vector<int> nodes) {
    place_memory(std::as_writable_bytes(std::span(memory.data(), memory.size())), nodes);
  });

  nb::enum_<Finish>(module, "Finish")
      .value("STORE", Finish::kStore)
      .value("ADD", Finish::kAdd)
      .value("ACTIVATE", Finish::kActivate)
      .value("GATE", Finish::kGate);

  nb::class_<ThreadPool>(module, "Threads", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](ThreadPool* self, nb::handle placements, bool is_simulated) {
            new (self) ThreadPool(read_placements(placements), is_simulated);
          },
          nb::arg("placements"), nb::arg("is_simulated") = false)
      .def("take_task_times", &ThreadPool::take_task_times)
      .def("ceilings", ceilings);
  nb::class_<BoundAdapter>(module, "Adapter").def(nb::init<std::vector<BoundAdapter::Matrices>>());

  nb::class_<BoundProgram>(module, "Program")
      .def(nb::init<std::string_view, ThreadPool&, nb::handle, int, Pages, Pages>(),
           nb::keep_alive<1, 3>())
      .def("embed", [](Self self, Weights table, float scale,
                       Buffer out) { self.embed(self.matrix(table), scale, self.rows(out)); })
      .def("embed_positions",
           [](Self self, Weights table, Buffer out) {
             self.embed_positions(self.matrix(table), self.rows(out));
           })
      .def("embed_segments",
           [](Self self, Weights table, Buffer out) {
             self.embed_segments(self.matrix(table), self.rows(out));
           })
      .def("given",
           [](Self self, int first_column, std::optional<Buffer> otherwise, Buffer out) {
             self.given(first_column, self.optional_rows(otherwise), self.rows(out));
           })
      .def("memorise",
           [](Self self, Buffer keys, Buffer values, CacheArguments cache) {
             self.memorise(self.rows(keys), self.rows(values), self.cache_spec(cache));
           })
      .def("attend_memory",
           [](Self self, Buffer queries, CacheArguments cache, int kv_heads, float scale,
              Buffer out) {
             self.attend_memory(self.rows(queries), self.cache_spec(cache), kv_heads, scale,
                                self.rows(out));
           })
      .def("store_only",
           [](Self self, Buffer keys, Buffer values, CacheArguments cache) {
             self.store_only(self.rows(keys), self.rows(values), self.cache_spec(cache));
           })
      .def("keep_row", [](Self self, Buffer x, int layer_group,
                          uint32_t offset) { self.keep_row(self.rows(x), {layer_group, offset}); })
      .def("previous_row",
           [](Self self, int layer_group, uint32_t offset, Buffer out) {
             self.previous_row({layer_group, offset}, self.rows(out));
           })
      .def("convolve_chunk",
           [](Self self, Buffer x, Buffer changes, Floats weights, Buffer out) {
             self.convolve_chunk(self.rows(x), self.rows(changes), self.span(weights),
                                 self.rows(out));
           })
      .def("token_numbers", [](Self self, Buffer out) { self.token_numbers(self.rows(out)); })
      .def("embed_ngrams",
           [](Self self, Buffer history, Weights table, int columns,
              Array<const uint64_t, 1> multipliers, NgramHeads heads, int separator, Buffer out) {
             const NgramHash hashing{self.span(multipliers), self.structs<NgramHash::Head>(heads),
                                     separator};
             self.embed_ngrams(self.rows(history), self.matrix(table), positive(columns), hashing,
                               self.rows(out));
           })
      .def("map_rows", &BoundProgram::map_rows, nb::arg("name"), nb::arg("inputs"), nb::arg("out"),
           nb::arg("weights") = std::vector<Floats>(), nb::arg("number") = 0.f, nb::arg("size") = 0)
      .def("gather",
           [](Self self, Buffer x, Array<const int32_t, 1> order, Buffer out) {
             self.gather(self.rows(x), self.span(order), self.rows(out));
           })
      .def("mix_experts",
           [](Self self, Buffer x, Buffer scores, Layers gates, Layers ups, Layers downs,
              ActivationArguments shape, RoutingArguments routing, std::optional<Buffer> add_to,
              Buffer out) {
             const Experts experts{self.linears(gates), self.linears(ups), self.linears(downs),
                                   activation(shape), self.routing(routing, ups.size())};
             self.mix_experts(self.rows(x), self.rows(scores), experts, self.optional_rows(add_to),
                              self.rows(out));
           })
      .def("project",
           [](Self self, Buffer x, std::vector<ProjectionArguments> arguments) {
             std::vector<Projection> projections;
             for (const auto& each : arguments) projections.push_back(self.projection(each));
             self.project(self.rows(x), projections);
           })
      .def("rope_angles",
           [](Self self, Floats frequencies, float magnitude, float growth, int period, int lag,
              Array<const int32_t, 1> axes, Buffer out) {
             self.rope_angles(
                 {self.span(frequencies), magnitude, growth, period, lag, self.span(axes)},
                 self.rows(out));
           })
      .def("project_heads",
           [](Self self, Buffer x, std::vector<Weights> matrices, int columns, Buffer out) {
             HeadProjections layer{{}, positive(columns)};
             for (const Weights& each : matrices) layer.matrices.push_back(self.matrix(each));
             self.project_heads(self.rows(x), layer, self.rows(out));
           })
      .def("convolve",
           [](Self self, Buffer x, Floats weights, bool has_silu, Tiles tiles, Buffer out) {
             self.convolve(self.rows(x), self.span(weights), has_silu,
                           self.structs<TilePlace>(tiles), self.rows(out));
           })
      .def("recur",
           [](Self self, Buffer x, Buffer steps, std::optional<Buffer> strengths, int key_heads,
              int key_dim, bool keys_alternate, RecurrenceHeads heads, Tiles tiles, Buffer out) {
             const Recurrence rule{positive(key_heads), positive(key_dim), keys_alternate,
                                   self.structs<Recurrence::Head>(heads)};
             self.recur(self.rows(x), self.rows(steps), self.optional_rows(strengths), rule,
                        self.structs<TilePlace>(tiles), self.rows(out));
           })
      .def("attend_again",
           [](Self self, Buffer queries, CacheArguments cache, int kv_heads, float scale,
              int window, bool sees_spans, Buffer out) {
             self.attend_again(self.rows(queries), self.cache_spec(cache), positive(kv_heads),
                               {scale, window, nullptr, sees_spans}, self.rows(out));
           })
      .def("attend", [](Self self, CallArguments call,
                        Buffer out) { self.attend(self.attention(call, out)); })
      .def("attend_bidirectionally",
           [](Self self, Buffer queries, Buffer keys, Buffer values, int head_dim, float scale,
              int window, Floats biases, Buffer out) {
             self.attend_bidirectionally({self.rows(queries), self.rows(keys), self.rows(values),
                                          self.rows(out), head_dim, scale, window,
                                          self.span(biases)});
           })
      .def("choose_keys",
           [](Self self, Buffer queries, Buffer keys, int group_tokens, int chosen_groups,
              int layer_group, size_t offset) {
             self.choose_keys({self.rows(queries), self.rows(keys), group_tokens, chosen_groups,
                               layer_group, offset});
           })
      .def("attend_chosen", [](Self self, CallArguments call,
                               Buffer out) { self.attend_chosen(self.attention(call, out)); })
      .def("attend_heavy_hitters",
           [](Self self, CallArguments call, Buffer out) {
             self.attend_heavy_hitters(self.attention(call, out));
           })
      .def("attend_fetched",
           [](Self self, CallArguments call, CacheArguments sketch, Floats basis,
              Floats mean_values, Buffer out) {
             self.attend_fetched(self.attention(call, out), self.cache_spec(sketch),
                                 self.span(basis), self.span(mean_values));
           })
      .def("select",
           [](Self self, std::vector<std::pair<Buffer, Buffer>> buffers) {
             std::vector<std::pair<Rows, Rows>> rows;
             for (const auto& [x, out] : buffers) rows.emplace_back(self.rows(x), self.rows(out));
             self.select(rows);
           })
      .def("sample", [](Self self, Buffer logits) { self.sample(self.rows(logits)); })
      .def("finish", [](Self self) { self.finish(); })
      .def("exchange", [](Self self, std::function<void(int)> call) { self.exchange(call); })
      .def("set_vocabulary", [](Self self, int size) { self.set_vocabulary(size); })
      .def("accept_drafts",
           [](Self self, nb::handle source) {
             const Batch batch = read_batch(source);
             const nb::gil_scoped_release release;
             self.accept_drafts(batch);
           })
      .def("run", run)
      .def("profile", profile);
}

}  // namespace plancha
