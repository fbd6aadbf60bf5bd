#include "runtime/program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "runtime/dispatch.h"

namespace plancha {

// A sine and a cosine, in doubles.
constexpr int kAngleCost = 64;

Program::Program(const Kernels& kernels, ThreadPool& threads, const Schedule& schedule,
                 int max_tokens, PagePool pool, PagePool slow_tier)
    : kernels_(kernels),
      max_tokens_(max_tokens),
      pages_(pool),
      slow_pages_(slow_tier),
      schedule_(schedule),
      pool_(threads),
      attention_(kernels, pool_),
      cross_attention_(kernels, pool_),
      bidirectional_(kernels, pool_),
      heavy_hitters_(kernels, pool_),
      fetcher_(kernels, pool_),
      indexer_(kernels, pool, pool_),
      experts_(schedule_, pool_),
      heads_(schedule_, pool_),
      recurrent_(pool, pool_),
      adapters_(kernels, pool_) {}

void Program::add_stage(Stage stage) {
  if (!unfused_.empty())
    stages_.push_back({"rows before " + stage.name.substr(0, stage.name.find(' ')),
                       fuse(std::exchange(unfused_, {}))});
  stages_.push_back(std::move(stage));
}

std::function<void(const Program::Step&)> Program::fuse(std::vector<RowTask> ops) {
  RowJobs jobs;
  for (const RowTask& op : ops) jobs.add(op.pieces);
  return [=, this](const Step& step) {
    const RowJobs::Plan plan = jobs.plan(step.rows, pool_.size(), schedule_.barrier_columns);
    if (!plan.cut)
      return pool_.run(step.rows, [&](int row, int) {
        for (const RowTask& op : ops) op.run(step, row, {0, op.pieces.width});
      });
    for (const Range job : plan.cut->jobs())
      pool_.run(step.rows * plan.slices, [&](int task, int) {
        for (int op = job.begin; op < job.end; ++op) {
          const Range own = plan.cut->op(op).slice(task % plan.slices, plan.slices);
          if (own.begin < own.end) ops[op].run(step, task / plan.slices, own);
        }
      });
  };
}

void Program::map_rows(std::string_view name, const RowCall& call) {
  const RowOp& op = find_row_op(kernels_, name);
  if (!op.fits(call))
    throw std::invalid_argument(std::string(name) + " does not fit its arguments");
  const RowPieces pieces = {.width = call.out.width,
                            .columns = op.piece_columns ? op.piece_columns(call) : 0,
                            .reach = std::max(call.size, 1),
                            .inputs = {call.inputs[0].data, call.inputs[1].data},
                            .out = call.out.data};
  unfused_.emplace_back(pieces, [call, run = op.run](const Step&, int row, Range own) {
    RowCall part = call;
    part.columns = own;
    run(part, row);
  });
}

void Program::gather(Rows x, std::span<const int32_t> order, Rows out) {
  require(int(order.size()) == out.width && out.data != x.data, "an order has the wrong width");
  for (int32_t column : order) require(column >= 0 && column < x.width, "no such column");
  unfused_.push_back([=](const Step&, int row) {
    std::ranges::transform(order, out[row], [&](int32_t column) { return x[row][column]; });
  });
}

void Program::project(Rows x, const std::vector<Projection>& projections) {
  std::vector<Product> products;
  std::vector<Chain> chains;
  for (const auto& [layer, finish, activation, operand, out] : projections) {
    const PackedMatrix& weights = layer.weights;
    const bool has_operand = finish == Finish::kAdd || finish == Finish::kGate;
    require(weights.matrix.columns == padded(x.width) && weights.rows == out.width &&
                (!has_operand || operand.width == out.width),
            "a projection has the wrong shape");
    // Buffers are shared, so a product may also write where an earlier one reads or writes.
    const auto depends_on = [&](const Product& earlier) {
      return earlier.out.data == operand.data || earlier.out.data == out.data ||
             earlier.operand.data == out.data;
    };
    const auto found = std::ranges::find_if(products, depends_on);
    if (found != products.end() && found - products.begin() >= chains.back().products.begin &&
        chains.back().format == weights.format && products.back().out.width == out.width) {
      ++chains.back().products.end;
    } else {
      if (found != products.end())
        multiply(x, std::exchange(products, {}), std::exchange(chains, {}));
      chains.push_back({weights.format, {int(products.size()), int(products.size()) + 1}});
    }
    products.push_back({weights.matrix, layer.bias, finish, activation, operand, out});
  }
  if (!products.empty()) multiply(x, products, chains);
}

void Program::multiply(Rows x, std::vector<Product> products, const std::vector<Chain>& chains) {
  const auto input = [=, this](const WeightFormat* format, size_t offset, const Step& step) {
    return PackedInput(*format, padded(x.width), step.rows, packed_.data() + offset, schedule_);
  };
  std::map<const WeightFormat*, size_t> offsets;  // of the input as packed for each format
  std::string name = "matmul";
  size_t size = 0;
  for (const Chain& chain : chains) {
    if (!offsets.emplace(chain.format, size).second) continue;
    const RowPieces pieces = {x.width, kPanel, x.width, {x.data}};
    unfused_.emplace_back(pieces, [=, format = chain.format](const Step& step, int row, Range own) {
      input(format, size, step).pack(x[row], row, own);
    });
    size += PackedInput::size(*chain.format, padded(x.width), max_tokens_);
    name += std::string(offsets.size() == 1 ? " " : "+") + chain.format->name;
  }
  packed_.reserve(size);

  const int first_layer = adapters_.admit(x, products, max_tokens_);
  const auto run = [=, this, matmuls = std::vector<Matmul>()](Step& step) mutable {
    adapters_.run(step.adapters, x, first_layer, products);
    matmuls.clear();
    for (const auto& [format, own] : chains)
      matmuls.push_back({input(format, offsets.at(format), step),
                         std::span(products).subspan(own.begin, own.end - own.begin)});
    run_matmuls(matmuls, schedule_, pool_);
  };
  const auto work = [=](const Step& step) {
    Work total;
    for (const auto& [format, own] : chains)
      for (int i = own.begin; i < own.end; ++i)
        total += matmul_work(*format, products[i].out.width, x.width, step.rows);
    return total;
  };
  int outputs = 0;
  for (const Product& product : products) outputs += product.out.width;
  add_stage({name + " " + std::to_string(x.width) + " -> " + std::to_string(outputs), run, work});
}

void Program::project_heads(Rows x, HeadProjections layer, Rows out) {
  heads_.admit(layer, x, out, max_tokens_);
  add_stage({"matmul by head", [=, this](Step& step) { heads_.run(layer, step.rows, x, out); },
             [=](const Step& step) {
               return matmul_work(*layer.matrices[0].format, out.width, layer.columns, step.rows);
             }});
}

void Program::mix_experts(Rows x, Rows scores, Experts experts, Rows add_to, Rows out) {
  require(size_t(scores.width) == experts.ups.size() && (!add_to.data || add_to.width == x.width) &&
              out.width == x.width,
          "the experts do not fit their input");
  experts_.admit(experts, x.width, max_tokens_);
  add_stage({"experts",
             [=, this](Step& step) { experts_.run(experts, step.rows, x, scores, add_to, out); },
             [=, this](const Step&) { return experts_.work(experts); }});
}

void Program::rope_angles(const RopeAngles& rope, Rows out) {
  const size_t half = rope.frequencies.size();
  require(size_t(out.width) == 2 * half && rope.period > 0, "the rotation has the wrong width");
  require(rope.axes.empty() || rope.axes.size() == half, "a frequency has no axis");
  for (int axis : rope.axes) require(axis >= 0 && axis < 3, "no such axis");
  // A piece is a frequency. Whatever reads the angles is wider, and so waits for them all.
  const RowPieces pieces = {.width = int(half), .columns = 1, .out = out.data, .cost = kAngleCost};
  unfused_.emplace_back(pieces, [=](const Step& step, int row, Range own) {
    const Token& token = step.batch.tokens[row];
    const int position = token.position;
    const float magnitude =
        rope.magnitude * (1 + rope.growth * std::log1p(float(position / rope.period)));
    for (int i = own.begin; i < own.end; ++i) {
      // Models are trained with the angle rounded to a float.
      const int64_t shift = rope.axes.empty() ? 0 : token.shifts[rope.axes[i]];
      const double angle = (float(position + shift) - rope.lag) * rope.frequencies[i];
      out[row][i] = float(std::cos(angle)) * magnitude;
      out[row][half + i] = float(std::sin(angle)) * magnitude;
    }
  });
}

void Program::select(const std::vector<std::pair<Rows, Rows>>& from_and_to) {
  std::vector<RowTask> copies;
  for (const auto& buffers : from_and_to) {
    const Rows x = buffers.first, out = buffers.second;
    require(out.width == x.width && out.data != x.data, "the selection does not fit its input");
    copies.emplace_back(RowPieces{x.width, kPanel}, [=](const Step& step, int row, Range own) {
      const float* from = x[step.batch.logits_requests[row].row];
      std::copy(from + own.begin, from + own.end, out[row] + own.begin);
    });
  }
  is_selected_ = true;
  // They read other rows than their own, so no other op may share their job.
  const auto run = [this, copy = fuse(copies)](Step& step) {
    step.rows = int(step.batch.logits_requests.size());
    if (attends_when_selected_) {
      selected_ = {
          {}, step.batch.page_tables, {}, {}, {}, step.batch.retentions, step.batch.groups};
      for (const LogitsRequest& wanted : step.batch.logits_requests)
        selected_.tokens.push_back(step.batch.tokens[wanted.row]);
      attention_.plan(selected_);
    }
    if (step.rows > 0) copy(step);
    if (step.adapters.empty()) return;
    step.adapters.clear();
    for (const LogitsRequest& wanted : step.batch.logits_requests)
      step.adapters.push_back(step.batch.adapters[step.batch.tokens[wanted.row].sequence]);
  };
  add_stage({"selection", run});
}

void Program::sample(Rows logits) {
  require(logits.width == vocabulary_, "the logits do not match the embedding");
  for (int thread = 0; thread < pool_.size(); ++thread)
    samplers_.emplace_back(kernels_, vocabulary_);
  const auto run = [=, this](Step& step) {
    const int rows = int(step.samples.size());
    const auto start = [&](int row, Sampler& sampler) {
      const LogitsRequest& wanted = step.batch.logits_requests[row];
      const int position = step.batch.tokens[wanted.row].position + 1;
      sampler.start(logits[row], wanted, position, step.samples[row]);
    };
    if (rows >= pool_.size())
      return pool_.run(rows, [&](int row, int thread) {
        start(row, samplers_[thread]);
        samplers_[thread].finish();
      });
    for (int row = 0; row < rows; ++row) start(row, samplers_[row]);
    Sampler::finish_together(samplers_, pool_);
  };
  add_stage({"sampling", run});
}

void Program::finish() {
  require(!has_cache_, "an encoder has no cache");
  is_encoder_ = true;
  add_stage({"the end", [](Step&) {}});
}

void Program::exchange(std::function<void(int)> function) {
  add_stage({"exchange", [=](Step& step) { function(step.rows); }});
}

void Program::set_vocabulary(int size) {
  require(size > 0 && size <= kMaxSize && !vocabulary_, "the vocabulary cannot be set to that");
  vocabulary_ = size;
}

void Program::check(const Batch& batch) const {
  const auto check_id = [&](int id) { require(id >= 0 && id < vocabulary_, "no such token id"); };
  const auto check_page = [&](int id) { require(id >= 0 && id < pages_.pages, "no such page"); };
  require(std::max(batch.tokens.size(), batch.logits_requests.size()) <= size_t(max_tokens_),
          "the batch is too large");
  require(batch.tokens.empty() || batch.groups >= layer_groups_, "a layer group has no page table");
  for (const auto& [prompt, recent, chosen, share, margin] : batch.retentions)
    require(prompt > 0 && recent >= 0 && chosen >= 0 && chosen <= kMaxSize - recent && share >= 0 &&
                share <= 1,
            "bad retention settings");
  for (const Token& token : batch.tokens) {
    check_id(token.id);
    require(token.position < positions_, "a position has no embedding");
    if (is_encoder_) continue;
    const Retention& retention = batch.retention(token.sequence);
    const int slot = evicts_ ? HeavyHitters::slot_of(retention, token.position) : token.position;
    for (int group = 0; group < batch.groups; ++group) {
      const std::vector<int>& pages = batch.page_table(token.sequence, group);
      require(
          slot >= 0 && size_t(slot / kPageTokens) < pages.size() && pages[slot / kPageTokens] >= 0,
          "a token has no page");
      require(!reads_every_page_ || !std::count(&pages[0], &pages[slot / kPageTokens], -1),
              "a token needs a page that was freed");
    }
  }
  for (const std::vector<int>& pages : batch.page_tables)
    for (int page : pages)
      if (page != -1) check_page(page);
  for (const auto& [from, to] : batch.page_copies) check_page(from), check_page(to);
  require(
      batch.adapters.empty() || batch.adapters.size() * batch.groups == batch.page_tables.size(),
      "the adapters do not match the sequences");
  for (const Adapter* adapter : batch.adapters)
    if (adapter) adapters_.check(*adapter);
  for (const LogitsRequest& wanted : batch.logits_requests) {
    require(size_t(wanted.row) < batch.tokens.size(), "a logits request has no token");
    require(wanted.allowed.empty() || wanted.allowed.size() * 8 >= size_t(vocabulary_),
            "a mask is too short");
    for (std::span<const int> ids : {wanted.prompt, {wanted.banned}, {wanted.named}})
      std::ranges::for_each(ids, check_id);
    std::ranges::for_each(wanted.output, check_id, &TokenCount::token);
    check_id(wanted.grouped_from);
    if (!wanted.sampling) {
      check_id(wanted.token);
      continue;
    }
    for (const auto& [token, bias] : wanted.sampling->logit_bias) check_id(token);
    std::ranges::for_each(wanted.sampling->only, check_id);
    require(wanted.sampling->temperature >= 0 && wanted.sampling->min_p <= 1,
            "bad sampling settings");
  }
}

std::vector<Sample> Program::run(const Batch& batch, std::vector<Timing>* timings) {
  check(batch);
  check_media(batch);
  ThreadPool::Turn turn(pool_);
  recurrent_.plan(batch);
  for (const auto& [from, to] : batch.page_copies)
    for (const auto& [data, pages, size] : {pages_, slow_pages_})
      if (size) std::memmove(data + to * size, data + from * size, size);
  is_encoder_ ? bidirectional_.plan(batch) : attention_.plan(batch);
  if (reads_memory_) plan_memories(batch);
  Step step{batch, turn, int(batch.tokens.size()),
            std::vector<Sample>(is_encoder_ ? 0 : batch.logits_requests.size())};
  if (!batch.adapters.empty())
    for (const Token& token : batch.tokens) step.adapters.push_back(batch.adapters[token.sequence]);
  for (const Stage& stage : stages_) {
    if (step.rows == 0) break;
    turn.give_way();
    if (!timings) {
      stage.run(step);
      continue;
    }
    const Stopwatch stopwatch;
    stage.run(step);
    const double seconds = stopwatch.seconds();
    timings->push_back({stage.name, seconds, {}});
    if (stage.work) timings->back().work = stage.work(step);
  }
  return std::move(step.samples);
}

}  // namespace plancha
