// The last minute of the server's metrics, over all its models.

const POINTS = 60, PATIENCE_MS = 5000;

const plots = [
  ["Tokens a second", "", (now, before) =>
    Math.max(0, now("generation_tokens_total") - before("generation_tokens_total")) /
      (now("seconds") - before("seconds"))],
  ["Requests running", "", (now) => now("num_requests_running")],
  ["Requests waiting", "", (now) => now("num_requests_waiting")],
  ["KV cache in use", "%", (now) => 100 * now("kv_cache_usage_perc", Math.max)],
  ["Prefix hits since start", "%", (now) =>
    100 * now("prefix_cache_hits_total") / (now("prefix_cache_queries_total") || 1)],
].map(([title, unit, read]) => {
  const figure = document.querySelector("#plot").content.firstElementChild.cloneNode(true);
  figure.querySelector("span").textContent = title;
  document.querySelector("#plots").append(figure);
  return { figure, unit, read, values: [] };
});

function draw({ figure, unit, values }) {
  const top = unit ? 100 : Math.max(1, ...values), first = POINTS - values.length;
  figure.querySelector("output").textContent = values.length ? +values.at(-1).toFixed(1) + unit : "\u2013";
  figure.querySelector("polyline").setAttribute("points",
    values.map((each, at) => `${first + at},${100 - 100 * each / top}`).join(" "));
}

async function scrape() {
  const response = await fetch("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error("no metrics");
  const samples = { seconds: [performance.now() / 1000] };
  for (const [, name, value] of (await response.text()).matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm))
    (samples[name] ??= []).push(+value);
  return (name, join = (a, b) => a + b) => (samples[name] ?? []).reduce((a, b) => join(a, b), 0);
}

export async function watch(before = null) {
  const now = await scrape().catch(() => null);
  for (const plot of plots) {
    plot.values = now && before ? [...plot.values, plot.read(now, before)].slice(-POINTS) : [];
    draw(plot);
  }
  document.querySelector("#plots").classList.toggle("stale", !now);
  document.querySelector("#plots-status").textContent =
    now ? "Each plot shows the last minute." : "There are no figures while the server is away.";
  setTimeout(watch, 1000, now);
}
