// A workgroup finds the first of a row's largest logits. It gives NONE if that is not finite.

var<storage> logits: array<vec4f>;
var<storage, read_write> tokens: array<u32>;

var<workgroup> top: atomic<u32>;
var<workgroup> first: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  if thread == 0 {
    atomicStore(&top, 0u);
    atomicStore(&first, NONE);
  }
  workgroupBarrier();
  var best = vec2u();  // a logit and its token
  for (var token = 4 * thread; token < settings.vocabulary; token += 4 * THREADS) {
    let four = logits[(logits_at(group.x) + token) / 4];
    for (var at = 0u; at < 4; at++) {
      let own = vec2(sortable(four[at]), token + at);
      if own.x > best.x && own.y < settings.vocabulary { best = own; }
    }
  }
  atomicMax(&top, best.x);
  workgroupBarrier();
  let logit = atomicLoad(&top);
  if best.x == logit { atomicMin(&first, best.y); }
  workgroupBarrier();
  let is_finite = logit > 0x00800000 && logit < 0xff800000;
  if thread == 0 { tokens[group.x] = select(NONE, atomicLoad(&first), is_finite); }
}
