// Pictures that go with a message, as data: URLs.

import { element } from "./markdown.js";

// No model here sees more, and the browser has little room to keep a chat in.
const LONGEST_PX = 2048, QUALITY = 0.9;

export async function read(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_PX / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height }), context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

export const thumbnail = (src) => element("img", { src, alt: "An attached image" });

export function content(text, images = []) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}
