// Attention with a running softmax. A workgroup has 8 queries of one KV head, and one split.
//
// Keys fall into blocks of 64 by their positions, which are dealt out to the splits in turn.
// A key that a query cannot see adds an exact zero, so its sums do not depend on its neighbours.
// For scores a thread has one key of the block, and for values it has pairs of dimensions.

var<storage> queries: array<f32>;
var<storage, read_write> parts: array<f32>;         // [row, head, split, dimension]
var<storage, read_write> part_sizes: array<vec2f>;  // each one's top score and sum of weights

const OWN_WORDS = (WORDS + THREADS - 1) / THREADS;
const FETCHED = 16u;

// The last axis has the four low queries, and then the four high ones.
var<workgroup> tile_queries: array<array<vec4f, 2>, 2 * WORDS>;
var<workgroup> key_weights: array<array<array<vec4f, 2>, FETCHED>, THREADS / FETCHED>;

// Consecutive tokens of one chunk.
struct Tile { row: u32, tokens: u32, first: Token }

// Each sees the keys from `begin` up to `end`. After `count` of them, the tile's last one repeats.
struct Queries { rows: vec4u, heads: vec4u, positions: vec4u, begin: vec4u, end: vec4u, count: u32 }

// `fade` is what earlier sums must be multiplied by. The total is of this thread's keys.
struct Softmax { top: vec4f, total: vec4f, fade: vec4f, weights: vec4f }

fn tile_at(index: u32) -> Tile {
  if settings.is_selected != 0 { return Tile(index, 1, token_at(wanted_row(index))); }
  let at = batch[TILES] + 2 * index;
  return Tile(batch[at], batch[at + 1], token_at(batch[at]));
}

fn queries_of(tile: Tile, chunk: Chunk, head: u32, first: u32) -> Queries {
  let total = tile.tokens * settings.sharing;
  let index = min(first + vec4u(0, 1, 2, 3), vec4(total - 1));
  let token = index / settings.sharing;
  let positions = tile.first.position + token;
  return Queries(tile.row + token, head * settings.sharing + index % settings.sharing, positions,
                 positions + 1 - min(positions + 1, vec4(settings.window)),
                 min(positions + settings.reach, vec4(chunk.start + chunk.tokens)),
                 min(4, total - min(first, total)));
}

fn dimension_of(four: Queries, dimension: u32) -> vec4f {
  if dimension >= DIM { return vec4f(); }
  let rows = four.rows;
  let starts = vec4(queries_at(rows.x), queries_at(rows.y), queries_at(rows.z), queries_at(rows.w));
  let at = starts + four.heads * DIM + dimension;
  return vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
}

fn with_pair(sums: mat2x4f, pair: vec2f, word: u32) -> mat2x4f {
  let even = tile_queries[2 * word];
  let odd = tile_queries[2 * word + 1];
  return mat2x4f(fma(odd[0], pair.yyyy, fma(even[0], pair.xxxx, sums[0])),
                 fma(odd[1], pair.yyyy, fma(even[1], pair.xxxx, sums[1])));
}

// Of one key with the low queries, and with the high ones.
fn products_of(source: Source, slot: u32) -> mat2x4f {
  var sums = mat2x4f();
  for (var word = 0u; word < WORDS; word += 4) {
    let pairs = mat4x2f(key_pair(source, slot, word), key_pair(source, slot, word + 1),
                        key_pair(source, slot, word + 2), key_pair(source, slot, word + 3));
    sums = with_pair(with_pair(sums, pairs[0], word), pairs[1], word + 1);
    sums = with_pair(with_pair(sums, pairs[2], word + 2), pairs[3], word + 3);
  }
  return sums;
}

fn advanced(before: Softmax, four: Queries, key: u32, products: vec4f, scales: vec2f,
            thread: u32) -> Softmax {
  let added = score_biases(four, key);
  let sees = (vec4(key) >= four.begin) & (vec4(key) < four.end) & (added > vec4(LOWEST));
  let scores = select(vec4(LOWEST), fma(products, vec4(scales.x * settings.scale), added), sees);
  let top = max(before.top, largest(scores, thread));
  let fade = select(exp(before.top - top), vec4(1.0), before.top == top);
  let weights = select(vec4f(), exp(scores - top), sees);
  let scaled = select(vec4f(), weights * scales.y, sees);
  return Softmax(top, fma(before.total, fade, weights), fade, scaled);
}

// The sums' columns are a pair's two dimensions for the low queries, and then for the high ones.
// All the values are fetched before any is used, so that the waits overlap.
fn with_values(before: mat4x4f, source: Source, first: u32, word: u32) -> mat4x4f {
  var pairs: array<vec2f, FETCHED>;
  for (var at = 0u; at < FETCHED; at++) {
    pairs[at] = value_pair(source, first % PAGE_TOKENS + at, word);
  }
  var sums = before;
  for (var at = 0u; at < FETCHED; at++) {
    let weights = key_weights[first % THREADS / FETCHED][at];
    let pair = pairs[at];
    sums = mat4x4f(fma(weights[0], pair.xxxx, sums[0]), fma(weights[0], pair.yyyy, sums[1]),
                   fma(weights[1], pair.xxxx, sums[2]), fma(weights[1], pair.yyyy, sums[3]));
  }
  return sums;
}

fn part_of(four: Queries, at: u32, split: u32) -> u32 {
  return (four.rows[at] * settings.heads + four.heads[at]) * SPLITS + split;
}

fn write_sizes(four: Queries, split: u32, top: vec4f, total: vec4f, thread: u32) {
  if thread < four.count {
    part_sizes[part_of(four, thread, split)] = vec2(top[thread], total[thread]);
  }
}

fn write_dimension(four: Queries, split: u32, dimension: u32, sums: vec4f) {
  if dimension >= DIM { return; }
  for (var at = 0u; at < four.count; at++) {
    parts[part_of(four, at, split) * DIM + dimension] = sums[at];
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let split = group.x;
  let head = group.y % settings.kv_heads;
  let tile = tile_at(group.z);
  let chunk = chunk_at(tile.first.chunk);
  let low = queries_of(tile, chunk, head, group.y / settings.kv_heads * 8);
  let high = queries_of(tile, chunk, head, group.y / settings.kv_heads * 8 + 4);
  let begin = low.begin.x;
  let end = high.end.w;
  let first_block = begin / THREADS + (split + SPLITS - begin / THREADS % SPLITS) % SPLITS;
  if low.count == 0 || first_block * THREADS >= end {
    write_sizes(low, split, vec4(LOWEST), vec4f(), thread);
    write_sizes(high, split, vec4(LOWEST), vec4f(), thread);
    return;
  }

  for (var at = thread; at < 2 * WORDS; at += THREADS) {
    tile_queries[at] = array(dimension_of(low, at), dimension_of(high, at));
  }
  workgroupBarrier();
  var lows = Softmax(vec4(LOWEST), vec4f(), vec4f(), vec4f());
  var highs = lows;
  var sums: array<mat4x4f, OWN_WORDS>;
  for (var start = first_block * THREADS; start < end; start += SPLITS * THREADS) {
    let key = start + thread;
    var products = mat2x4f();
    var scales = vec2f();
    if key >= begin && key < end {
      let source = source_of(chunk, head, key);
      scales = scales_of(source, key % PAGE_TOKENS);
      products = products_of(source, key % PAGE_TOKENS);
    }
    lows = advanced(lows, low, key, products[0], scales, thread);
    highs = advanced(highs, high, key, products[1], scales, thread);
    key_weights[thread / FETCHED][thread % FETCHED] = array(lows.weights, highs.weights);
    workgroupBarrier();

    for (var own = 0u; own < OWN_WORDS; own++) {
      sums[own] = mat4x4f(sums[own][0] * lows.fade, sums[own][1] * lows.fade,
                          sums[own][2] * highs.fade, sums[own][3] * highs.fade);
    }
    let stop = min(start + THREADS, end);
    for (var first = max(start, begin / FETCHED * FETCHED); first < stop; first += FETCHED) {
      let source = source_of(chunk, head, first);
      for (var own = 0u; own < OWN_WORDS; own++) {
        let word = own * THREADS + thread;
        if word < WORDS { sums[own] = with_values(sums[own], source, first, word); }
      }
    }
    workgroupBarrier();
  }

  write_sizes(low, split, lows.top, sum_over(lows.total, thread, THREADS), thread);
  write_sizes(high, split, highs.top, sum_over(highs.total, thread, THREADS), thread);
  for (var own = 0u; own < OWN_WORDS; own++) {
    let dimension = 2 * (own * THREADS + thread);
    write_dimension(low, split, dimension, sums[own][0]);
    write_dimension(low, split, dimension + 1, sums[own][1]);
    write_dimension(high, split, dimension, sums[own][2]);
    write_dimension(high, split, dimension + 1, sums[own][3]);
  }
}
