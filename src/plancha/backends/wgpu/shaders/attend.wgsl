// Attention with a running softmax. A workgroup has 8 queries of one KV head, and one split.
//
// Keys fall into blocks of 64 by their positions, and the blocks are dealt out to the splits in turn.
// A key that a query cannot see adds an exact zero, so its sums do not depend on its neighbours.
// For scores a thread has one key of the block, and for values it has pairs of dimensions.

var<storage> queries: array<f32>;
var<storage, read_write> parts: array<f32>;        // [row, head, split, dimension]
var<storage, read_write> part_sizes: array<vec2f>;  // the top score and the sum of weights of each

const OWN_WORDS = (WORDS + THREADS - 1) / THREADS;

// The second axis has the first four queries, and then the others.
var<workgroup> tile_queries: array<array<vec4f, 2>, 2 * WORDS>;
var<workgroup> key_weights: array<array<vec4f, 2>, THREADS>;

// Consecutive tokens of one chunk.
struct Tile { row: u32, tokens: u32, first: Token }

// Each sees the keys from `begin` up to `end`.
struct Queries { rows: vec4u, heads: vec4u, positions: vec4u, begin: vec4u, end: vec4u }

// `fade` is what earlier sums must be multiplied by. The total is of this thread's keys.
struct Softmax { top: vec4f, total: vec4f, fade: vec4f, weights: vec4f }

fn tile_at(index: u32) -> Tile {
  if settings.is_selected != 0 { return Tile(index, 1, token_at(wanted_row(index))); }
  let at = batch[TILES] + 2 * index;
  return Tile(batch[at], batch[at + 1], token_at(batch[at]));
}

// Past the tile's end, its last query repeats.
fn queries_of(tile: Tile, chunk: Chunk, head: u32, first: u32) -> Queries {
  let index = min(first + vec4u(0, 1, 2, 3), vec4(tile.tokens * settings.sharing - 1));
  let token = index / settings.sharing;
  let positions = tile.first.position + token;
  return Queries(tile.row + token, head * settings.sharing + index % settings.sharing, positions,
                 positions + 1 - min(positions + 1, vec4(settings.window)),
                 min(positions + settings.reach, vec4(chunk.start + chunk.tokens)));
}

fn dimension_of(four: Queries, at: u32) -> vec4f {
  if at >= DIM { return vec4f(); }
  let column = four.heads * DIM + at;
  return vec4(queries[queries_at(four.rows.x) + column.x], queries[queries_at(four.rows.y) + column.y],
              queries[queries_at(four.rows.z) + column.z], queries[queries_at(four.rows.w) + column.w]);
}

fn with_pair(sums: mat2x4f, pair: vec2f, word: u32) -> mat2x4f {
  let even = tile_queries[2 * word];
  let odd = tile_queries[2 * word + 1];
  return mat2x4f(fma(odd[0], pair.yyyy, fma(even[0], pair.xxxx, sums[0])),
                 fma(odd[1], pair.yyyy, fma(even[1], pair.xxxx, sums[1])));
}

fn advanced(before: Softmax, four: Queries, key: u32, products: vec4f, scales: vec2f,
            thread: u32) -> Softmax {
  let added = score_biases(four, key);
  let sees = (vec4(key) >= four.begin) & (vec4(key) < four.end) & (added > vec4(LOWEST));
  let scores = select(vec4(LOWEST), fma(products, vec4(scales.x * settings.scale), added), sees);
  let top = max(before.top, largest(scores, thread));
  let fade = select(exp(before.top - top), vec4(1.0), before.top == top);
  let weights = select(vec4f(), exp(scores - top), sees);
  return Softmax(top, fma(before.total, fade, weights), fade, select(vec4f(), weights * scales.y, sees));
}

fn part_of(four: Queries, at: u32, split: u32) -> u32 {
  return (four.rows[at] * settings.heads + four.heads[at]) * settings.splits + split;
}

fn write_sizes(four: Queries, count: u32, split: u32, top: vec4f, total: vec4f, thread: u32) {
  if thread < min(count, 4) { part_sizes[part_of(four, thread, split)] = vec2(top[thread], total[thread]); }
}

fn write_dimension(four: Queries, count: u32, split: u32, dimension: u32, sums: vec4f) {
  if dimension >= DIM { return; }
  for (var at = 0u; at < min(count, 4); at++) { parts[part_of(four, at, split) * DIM + dimension] = sums[at]; }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let split = group.x;
  let head = group.y % settings.kv_heads;
  let first = group.y / settings.kv_heads * 8;
  let tile = tile_at(group.z);
  if first >= tile.tokens * settings.sharing { return; }
  let low_count = tile.tokens * settings.sharing - first;
  let high_count = low_count - min(low_count, 4);
  let chunk = chunk_at(tile.first.chunk);
  let low = queries_of(tile, chunk, head, first);
  let high = queries_of(tile, chunk, head, first + 4);
  let begin = low.begin.x;
  let end = high.end.w;
  let first_block = begin / THREADS + (split + settings.splits - begin / THREADS % settings.splits) % settings.splits;
  if first_block * THREADS >= end {
    write_sizes(low, low_count, split, vec4(LOWEST), vec4f(), thread);
    write_sizes(high, high_count, split, vec4(LOWEST), vec4f(), thread);
    return;
  }

  for (var at = thread; at < 2 * WORDS; at += THREADS) {
    tile_queries[at] = array(dimension_of(low, at), dimension_of(high, at));
  }
  workgroupBarrier();
  var low_softmax = Softmax(vec4(LOWEST), vec4f(), vec4f(), vec4f());
  var high_softmax = low_softmax;
  // The columns are a pair's two dimensions for the low queries, and then for the high ones.
  var sums: array<mat4x4f, OWN_WORDS>;
  for (var start = first_block * THREADS; start < end; start += settings.splits * THREADS) {
    let key = start + thread;
    var products = mat2x4f();
    var scales = vec2f();
    if key >= begin && key < end {
      let source = source_of(chunk, head, key);
      let slot = key % PAGE_TOKENS;
      scales = scales_of(source, slot);
      for (var word = 0u; word < WORDS; word += 4) {
        let pairs = mat4x2f(key_pair(source, slot, word), key_pair(source, slot, word + 1),
                            key_pair(source, slot, word + 2), key_pair(source, slot, word + 3));
        products = with_pair(with_pair(products, pairs[0], word), pairs[1], word + 1);
        products = with_pair(with_pair(products, pairs[2], word + 2), pairs[3], word + 3);
      }
    }
    low_softmax = advanced(low_softmax, low, key, products[0], scales, thread);
    high_softmax = advanced(high_softmax, high, key, products[1], scales, thread);
    key_weights[thread] = array(low_softmax.weights, high_softmax.weights);
    workgroupBarrier();

    for (var own = 0u; own < OWN_WORDS; own++) {
      let word = own * THREADS + thread;
      var sum = mat4x4f(sums[own][0] * low_softmax.fade, sums[own][1] * low_softmax.fade,
                        sums[own][2] * high_softmax.fade, sums[own][3] * high_softmax.fade);
      let stop = select(0, min(start + THREADS, end), word < WORDS);
      for (var position = max(start, begin); position < stop;) {
        let source = source_of(chunk, head, position);
        let page_end = min(stop, (position / PAGE_TOKENS + 1) * PAGE_TOKENS);
        for (; position < page_end; position++) {
          let pair = value_pair(source, position % PAGE_TOKENS, word);
          let weights = key_weights[position - start];
          sum = mat4x4f(fma(weights[0], pair.xxxx, sum[0]), fma(weights[0], pair.yyyy, sum[1]),
                        fma(weights[1], pair.xxxx, sum[2]), fma(weights[1], pair.yyyy, sum[3]));
        }
      }
      sums[own] = sum;
    }
    workgroupBarrier();
  }

  write_sizes(low, low_count, split, low_softmax.top, sum_over(low_softmax.total, thread, THREADS), thread);
  write_sizes(high, high_count, split, high_softmax.top, sum_over(high_softmax.total, thread, THREADS), thread);
  for (var own = 0u; own < OWN_WORDS; own++) {
    let dimension = 2 * (own * THREADS + thread);
    write_dimension(low, low_count, split, dimension, sums[own][0]);
    write_dimension(low, low_count, split, dimension + 1, sums[own][1]);
    write_dimension(high, high_count, split, dimension, sums[own][2]);
    write_dimension(high, high_count, split, dimension + 1, sums[own][3]);
  }
}
