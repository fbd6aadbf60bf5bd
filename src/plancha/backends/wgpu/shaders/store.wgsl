// A workgroup takes one head of a token. A query or a key gets its norm and RoPE.
// A query then goes to `out`, and a key or a value into its page.

var<storage> queries: array<f32>;
var<storage> keys: array<f32>;
var<storage> values: array<f32>;
var<storage> query_angles: array<f32>;
var<storage> key_angles: array<f32>;
var<storage> norms: array<f32>;  // the queries' weights, and then the keys'
var<storage, read_write> out: array<f32>;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

var<workgroup> numbers: array<f32, 2 * WORDS>;  // with zeros after the head's
var<workgroup> peak: atomic<u32>;

fn input(kind: u32, row: u32, column: u32) -> f32 {
  if kind == QUERY { return queries[queries_at(row) + column]; }
  if kind == KEY { return keys[keys_at(row) + column]; }
  return values[values_at(row) + column];
}

fn angle(kind: u32, row: u32, at: u32) -> f32 {
  if kind == QUERY { return query_angles[query_angles_at(row) + at]; }
  return key_angles[key_angles_at(row) + at];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = group.y;
  let stored = group.x - settings.heads;
  let kind = select(KEY + stored / settings.kv_heads, QUERY, group.x < settings.heads);
  let head = select(stored % settings.kv_heads, group.x, kind == QUERY);
  // It is negative if there is no norm.
  let epsilon = vec3(settings.query_epsilon, settings.key_epsilon, -1)[kind];
  let pairs = vec3(settings.query_pairs, settings.key_pairs, 0)[kind];

  var squares = 0.0;
  if thread == 0 { atomicStore(&peak, 0u); }
  for (var at = thread; at < 2 * WORDS; at += THREADS) {
    numbers[at] = select(0, input(kind, row, head * DIM + min(at, DIM - 1)), at < DIM);
    squares = fma(numbers[at], numbers[at], squares);
  }
  squares = sum_over(vec4(squares), thread, THREADS).x;
  if epsilon >= 0 {
    let factor = inverseSqrt(squares / f32(DIM) + epsilon);
    for (var at = thread; at < DIM; at += THREADS) {
      numbers[at] *= factor * norms[kind * DIM + at];
    }
  }
  workgroupBarrier();
  for (var at = thread; at < pairs; at += THREADS) {
    let pair = vec2(numbers[at], numbers[pairs + at]);
    let turned = pair * angle(kind, row, at) + vec2(-pair.y, pair.x) * angle(kind, row, pairs + at);
    numbers[at] = turned.x;
    numbers[pairs + at] = turned.y;
  }
  workgroupBarrier();
  for (var at = thread; at < DIM; at += THREADS) {
    if kind == QUERY { out[out_at(row) + head * DIM + at] = numbers[at]; }
    // As bits, a NaN is the largest, so it reaches the scale.
    atomicMax(&peak, bitcast<u32>(numbers[at]) & 0x7fffffff);
  }
  workgroupBarrier();
  if kind == QUERY { return; }

  let token = token_at(row);
  let place = head_place(chunk_at(token.chunk), head, token.position);
  let slot = token.position % PAGE_TOKENS;
  let size = bitcast<f32>(atomicLoad(&peak));
  for (var word = thread; word < WORDS; word += THREADS) {
    let pair = vec2(numbers[2 * word], numbers[2 * word + 1]) / max(size, 1e-30);
    let at = select(VALUES_START + slot * WORDS + word, word * PAGE_TOKENS + slot, kind == KEY);
    write_pool(place, at, pack2x16snorm(pair));
  }
  if thread == 0 {
    write_pool(place, SCALES_START + (kind - KEY) * PAGE_TOKENS + slot, bitcast<u32>(size / 32767));
  }
}
