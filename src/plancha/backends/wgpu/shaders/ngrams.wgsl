// The table's row for each head of a token, as `NgramHash` defines it.
// Numbers of 64 bits are pairs, the low word first.

var<storage> history: array<f32>;
var<storage> multipliers: array<vec2u>;
var<storage> heads: array<u32>;  // each one's length, size and offset
var<storage, read_write> out: array<u32>;

fn times(a: vec2u, b: u32) -> vec2u {
  let parts = vec4(a.x & 0xffff, a.x >> 16, b & 0xffff, b >> 16);
  let lower = parts.y * parts.z + ((parts.x * parts.z) >> 16);
  let upper = parts.x * parts.w + (lower & 0xffff);
  return vec2(a.x * b, a.y * b + parts.y * parts.w + (lower >> 16) + (upper >> 16));
}

// The size is below 2^31.
fn modulo(a: vec2u, size: u32) -> u32 {
  var rest = a.y % size;
  for (var bit = 32u; bit > 0; bit--) { rest = (2 * rest + ((a.x >> (bit - 1)) & 1)) % size; }
  return rest;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= settings.head_count { return; }
  var mixed = vec2u();
  var is_cut = false;
  for (var back = 0u; back < heads[3 * id.x]; back++) {
    let token = u32(history[history_at(id.y) + back]) - 1;
    is_cut = is_cut || (back > 0 && (token == NONE || token == settings.separator));
    mixed ^= times(multipliers[back], select(token, settings.separator, is_cut));
  }
  out[out_at(id.y) + id.x] = heads[3 * id.x + 2] + modulo(mixed, heads[3 * id.x + 1]);
}
