// A token's score for each whole group of keys, as `Index` defines it, and as `sortable` has it.

var<storage> queries: array<f32>;
var<storage, read_write> chosen: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let token = token_at(id.y);
  let chunk = chunk_at(token.chunk);
  let groups = (token.position + 1) / settings.group_tokens;
  for (var group = id.x; group < groups; group += grid.x * THREADS) {
    let last = (group + 1) * settings.group_tokens - 1;
    let place = head_place(chunk, settings.kv_heads, last);
    var score = 0.0;
    for (var head = 0u; head < settings.heads; head++) {
      var product = 0.0;
      for (var at = 0u; at < settings.dim; at++) {
        let key = bitcast<f32>(read_pool(place, at * PAGE_TOKENS + last % PAGE_TOKENS));
        product = fma(queries[queries_at(id.y) + head * settings.dim + at], key, product);
      }
      score += max(product, 0);
    }
    chosen[chosen_at(id.y) + group] = sortable(score);
  }
}
