// A recurrent state is floats that run through a sequence's pages, in this layer's part of each.
// `pages` says where in the batch the list of those pages starts.

fn state_place(pages: u32, index: u32) -> Place {
  let word = settings.state_start + index;
  let page = locate(batch[pages + word / settings.page_words]);
  return Place(page.slab, page.word + word % settings.page_words);
}

fn read_state(chunk: Chunk, index: u32) -> f32 {
  if chunk.start == 0 { return 0; }
  return bitcast<f32>(read_pool(state_place(chunk.state, index), 0));
}

fn write_state(pages: u32, index: u32, number: f32) {
  write_pool(state_place(pages, index), 0, bitcast<u32>(number));
}
