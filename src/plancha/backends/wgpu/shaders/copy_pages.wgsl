// A thread has the same word of every page, so the copies keep their order.

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if id.x >= settings.page_words { return; }
  for (var copy = 0u; copy < batch[COPY_COUNT]; copy++) {
    let at = batch[COPIES] + 2 * copy;
    write_pool(locate(batch[at + 1]), id.x, read_pool(locate(batch[at]), id.x));
  }
}
