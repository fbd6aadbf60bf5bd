// Keys and values for attend.wgsl, from the rows of an encoder's own input.

var<storage> keys: array<f32>;
var<storage> values: array<f32>;
var<storage> biases: array<f32>;  // [head, key - query + middle]

// Rows after the `last` slot's are another input's.
struct Source { row: u32, column: u32, last: u32 }

fn source_of(chunk: Chunk, head: u32, position: u32) -> Source {
  let first = position / PAGE_TOKENS * PAGE_TOKENS;
  return Source(chunk.row + first, head * DIM, chunk.tokens - 1 - first);
}

fn within_head(pair: vec2f, word: u32) -> vec2f {
  return select(vec2f(), pair, 2 * word + vec2u(0, 1) < vec2(DIM));
}

fn key_pair(source: Source, slot: u32, word: u32) -> vec2f {
  let at = keys_at(source.row + slot) + source.column + 2 * word;
  return within_head(vec2(keys[at], keys[at + 1]), word);
}

fn value_pair(source: Source, slot: u32, word: u32) -> vec2f {
  let at = values_at(source.row + min(slot, source.last)) + source.column + 2 * word;
  return within_head(vec2(values[at], values[at + 1]), word);
}

fn scales_of(source: Source, slot: u32) -> vec2f { return vec2(1.0); }

fn score_biases(four: Queries, key: u32) -> vec4f {
  if settings.offsets == 0 { return vec4f(); }
  let at = four.heads * settings.offsets + settings.offsets / 2 + key - four.positions;
  return vec4(biases[at.x], biases[at.y], biases[at.z], biases[at.w]);
}
