// A workgroup lists the choices of one expert: their count, and then each one's index.
// Their order varies, which changes no bit, as each row of a product is summed apart.

var<storage> choices: array<u32>;
var<storage, read_write> routes: array<u32>;

var<workgroup> count: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  if thread == 0 { atomicStore(&count, 0u); }
  workgroupBarrier();
  let first = group.x * settings.route_words;
  for (var at = thread; at < batch[ROWS + settings.is_selected] * settings.chosen; at += THREADS) {
    if choices[at] == group.x { routes[first + 1 + atomicAdd(&count, 1u)] = at; }
  }
  workgroupBarrier();
  if thread == 0 { routes[first] = atomicLoad(&count); }
}
