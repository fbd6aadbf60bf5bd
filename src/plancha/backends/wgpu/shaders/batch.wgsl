// A step's integers, as step.py lays them out. Every shader has these.
//
// Despite WGSL's rules, wgpu's C interface leaves workgroup memory as it finds it.

@group(0) @binding(0) var<storage> batch: array<u32>;

const PAGE_TOKENS = 32u;
const NONE = 0xffffffffu;
// Shaders may be compiled as if there were no infinities.
const LOWEST = -1e30f;

// The first integers. Those from WANTED on say where a list starts.
const ROWS = 0u;  // and then how many of them are wanted
const COPY_COUNT = 2u;
const WANTED = 3u;
const TILES = 4u;
const CHUNKS = 5u;
const COPIES = 6u;
const TOKENS_START = 7u;

struct Token { id: u32, position: u32, chunk: u32 }

struct Chunk {
  row: u32,
  tokens: u32,
  start: u32,
  second_text: u32,
  tables: u32,  // where its page tables start, one after another
  state: u32,   // where its state's pages do
  saves: u32,   // pairs of a count of tokens and where pages start, rising, and then NONE
}

fn token_at(row: u32) -> Token {
  let at = TOKENS_START + 3 * row;
  return Token(batch[at], batch[at + 1], batch[at + 2]);
}

fn chunk_at(index: u32) -> Chunk {
  let at = batch[CHUNKS] + 7 * index;
  return Chunk(batch[at], batch[at + 1], batch[at + 2], batch[at + 3], batch[at + 4],
               batch[at + 5], batch[at + 6]);
}

fn wanted_row(index: u32) -> u32 { return batch[batch[WANTED] + index]; }

fn page_of(chunk: Chunk, group: u32, position: u32) -> u32 {
  let pages = (chunk.start + chunk.tokens + PAGE_TOKENS - 1) / PAGE_TOKENS;
  return batch[chunk.tables + group * pages + position / PAGE_TOKENS];
}

// Its exponential cannot overflow.
fn sigmoid(x: f32) -> f32 {
  let small = exp(-abs(x));
  return select(1.0, small, x < 0) / (1 + small);
}

// An integer that sorts as the float does, with any NaN on top. It is never 0.
fn sortable(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffff;
  let order = select(0x80000000 + size, 0x80000000 - size, bitcast<i32>(x) < 0);
  return select(order, NONE, size > 0x7f800000);
}
