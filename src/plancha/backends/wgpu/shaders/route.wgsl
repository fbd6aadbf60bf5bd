// A workgroup chooses one token's experts, the best first, and gives each its share.

var<storage> scores: array<f32>;
var<storage> by_expert: array<vec2f>;  // a bias for choosing, and a factor for the share
var<storage, read_write> choices: array<u32>;
var<storage, read_write> shares: array<f32>;

var<workgroup> weights: array<f32, EXPERTS>;
var<workgroup> keys: array<f32, EXPERTS>;
var<workgroup> merits: array<u32, EXPERTS>;  // first of groups, and then of experts
var<workgroup> is_kept: array<u32, EXPERTS>;
var<workgroup> ranking: array<u32, EXPERTS>;

// Of equal merits, the earlier wins.
fn rank_of(own: u32, count: u32) -> u32 {
  var rank = 0u;
  for (var other = 0u; other < count; other++) {
    rank += u32(merits[other] > merits[own] || (merits[other] == merits[own] && other < own));
  }
  return rank;
}

fn best_two(first: u32, count: u32) -> f32 {
  var best = vec2(LOWEST);
  for (var at = first; at < first + count; at++) {
    best = vec2(max(best.x, keys[at]), max(best.y, min(best.x, keys[at])));
  }
  return best.x + select(best.y, 0, count == 1);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let source = scores_at(group.x);
  var top = LOWEST;
  for (var at = thread; at < EXPERTS; at += THREADS) { top = max(top, scores[source + at]); }
  top = largest(vec4(top), thread).x;
  var total = 0.0;
  for (var at = thread; at < EXPERTS; at += THREADS) {
    let score = scores[source + at];
    weights[at] = select(exp(score - top), sigmoid(score), settings.is_sigmoid != 0);
    keys[at] = select(score, weights[at] + by_expert[at].x, settings.is_sigmoid != 0);
    total += weights[at];
  }
  total = select(sum_over(vec4(total), thread, THREADS).x, 1, settings.is_sigmoid != 0);
  workgroupBarrier();

  let size = EXPERTS / settings.groups;
  if settings.groups > 1 {
    for (var at = thread; at < settings.groups; at += THREADS) {
      merits[at] = sortable(best_two(at * size, size));
    }
  }
  workgroupBarrier();
  for (var at = thread; at < settings.groups; at += THREADS) {
    is_kept[at] = u32(rank_of(at, settings.groups) < settings.chosen_groups);
  }
  workgroupBarrier();
  for (var at = thread; at < EXPERTS; at += THREADS) {
    merits[at] = sortable(keys[at]) * is_kept[at / size];
  }
  workgroupBarrier();
  for (var at = thread; at < EXPERTS; at += THREADS) { ranking[rank_of(at, EXPERTS)] = at; }
  workgroupBarrier();

  if settings.normalise != 0 {
    total *= settings.epsilon;
    for (var rank = 0u; rank < settings.chosen; rank++) { total += weights[ranking[rank]]; }
  }
  for (var rank = thread; rank < settings.chosen; rank += THREADS) {
    let expert = ranking[rank];
    choices[group.x * settings.chosen + rank] = expert;
    shares[group.x * settings.chosen + rank] = weights[expert] / total * by_expert[expert].y;
  }
}
