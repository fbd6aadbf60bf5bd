// One layer's part of a page has, for each KV head:
//   keys    [word, slot]  so that threads with neighbouring keys read neighbouring words
//   values  [slot, word]  so that threads with neighbouring dimensions do
//   scales  [key or value, slot]
// A word is two int16 codes. A sparse layer's index keys follow, as [dimension, slot] of floats.

const HEAD_WORDS = PAGE_TOKENS * (2 * WORDS + 2);
const VALUES_START = PAGE_TOKENS * WORDS;
const SCALES_START = 2 * PAGE_TOKENS * WORDS;

fn head_place(chunk: Chunk, head: u32, position: u32) -> Place {
  let page = locate(page_of(chunk, settings.layer_group, position));
  return Place(page.slab, page.word + head * HEAD_WORDS);
}
