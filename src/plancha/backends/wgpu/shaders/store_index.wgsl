// Puts each token's index key in its page, after the heads.

var<storage> keys: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= settings.dim { return; }
  let token = token_at(id.y);
  let place = head_place(chunk_at(token.chunk), settings.kv_heads, token.position);
  let key = keys[keys_at(id.y) + id.x];
  write_pool(place, id.x * PAGE_TOKENS + token.position % PAGE_TOKENS, bitcast<u32>(key));
}
