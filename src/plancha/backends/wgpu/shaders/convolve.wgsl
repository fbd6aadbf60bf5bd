// A thread takes one channel through a chunk. The state is [earlier input, channel].

var<storage> x: array<f32>;
var<storage> weights: array<f32>;  // [tap, channel], and then the biases
var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let channels = settings.channels;
  if id.x >= channels { return; }
  let chunk = chunk_at(id.y);
  var window: array<f32, TAPS>;
  for (var tap = 0u; tap + 1 < TAPS; tap++) {
    window[tap] = read_state(chunk, tap * channels + id.x);
  }
  var save = chunk.saves;
  for (var done = 0u;; done++) {
    for (; batch[save] == done; save += 2) {
      for (var tap = 0u; tap + 1 < TAPS; tap++) {
        write_state(batch[save + 1], tap * channels + id.x, window[tap]);
      }
    }
    if done == chunk.tokens { break; }
    window[TAPS - 1] = x[x_at(chunk.row + done) + id.x];
    var sum = weights[TAPS * channels + id.x];
    for (var tap = 0u; tap < TAPS; tap++) {
      sum = fma(weights[tap * channels + id.x], window[tap], sum);
    }
    for (var tap = 1u; tap < TAPS; tap++) { window[tap - 1] = window[tap]; }
    out[out_at(chunk.row + done) + id.x] = select(sum, sum * sigmoid(sum), settings.has_silu != 0);
  }
}
