// The live charts, drawn from the recent answers of v1/stats.

/** @typedef {import("./api.js").Stats} Stats */
/** @typedef {import("./api.js").ModelStats} ModelStats */
/** @typedef {{age: number, value: number | null}} Point `age` is in seconds. A null value breaks the line. */
/** @typedef {{x: (age: number) => number, y: (value: number) => number}} Scales */

const SPANS_SECONDS = [15, 30, 45, 60, 90, 120];
// Samples further apart than this, as when the tab was hidden, are not joined.
const GAP_SECONDS = 5;
const MARGIN = { top: 8, right: 6, bottom: 20, left: 36 };

const modelChoice = document.querySelector("#charted-model");
const tokenChoice = document.querySelector("#counted-tokens");
const measureChoice = document.querySelector("#latency-measure");
const shortNumber = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {Stats[]} */
let recent = [];

/** @returns {void} */
export function setUpCharts() {
  const metrics = document.querySelector("#metrics");
  metrics.addEventListener("change", drawCharts);
  const observer = new ResizeObserver(drawCharts);
  for (const svg of metrics.querySelectorAll(".chart svg")) observer.observe(svg);
}

/** @param {Stats} stats @returns {void} */
export function recordStats(stats) {
  recent = recent.filter(({ time }) => time < stats.time && time >= stats.time - SPANS_SECONDS.at(-1));
  recent.push(stats);
  drawCharts();
}

/** @returns {void} */
export function drawCharts() {
  const samples = recent.map(({ models }) => models.find((model) => model.name === modelChoice.value));
  const now = samples.at(-1);
  /** @type {(measure: (sample: ModelStats, index: number) => number | null | undefined) => Point[]} */
  const series = (measure) =>
    samples.flatMap((sample, index) => {
      const age = recent.at(-1).time - recent[index].time;
      const point = { age, value: (sample && measure(sample, index)) ?? null };
      return secondsBefore(index) > GAP_SECONDS ? [{ age, value: null }, point] : [point];
    });

  setText("#running", now?.running.toLocaleString("en") ?? "–");
  setText("#waiting", now?.waiting.toLocaleString("en") ?? "–");
  setText("#requests", now?.requests_total.toLocaleString("en") ?? "–");

  const throughput = series((sample, index) => {
    const tokens = sample[tokenChoice.value] - samples[index - 1]?.[tokenChoice.value];
    // A total falls when the server restarts.
    return tokens >= 0 && secondsBefore(index) <= GAP_SECONDS ? tokens / secondsBefore(index) : null;
  });
  drawChart("#throughput", [throughput], "tokens/s", "No samples yet");

  const inSeconds = samples.some((sample) => sample?.[measureChoice.value]?.p99 >= 1);
  const percentiles = ["p50", "p95", "p99"].map((name) =>
    series(({ [measureChoice.value]: measured }) => measured && measured[name] * (inSeconds ? 1 : 1000)),
  );
  drawChart("#latency", percentiles, inSeconds ? "s" : "ms", "No recent requests");
  if (now) document.querySelector("#latency .legend").title = `Over the last ${recent.at(-1).window_seconds} s`;

  const kvUse = series((sample) => (sample.kv_pages ? (100 * sample.kv_pages_used) / sample.kv_pages : null));
  drawChart("#kv", [kvUse], "%", now ? "This model has no KV cache" : "No samples yet");
  const pages = now?.kv_pages ? [now.kv_pages_used, now.kv_pages].map((count) => count.toLocaleString("en")) : null;
  setText("#kv-pages", pages ? `${pages[0]} of ${pages[1]} pages` : "");
}

/** @param {number} index @returns {number} the time since the sample before */
function secondsBefore(index) {
  return index ? recent[index].time - recent[index - 1].time : 0;
}

/** @param {string} selector @param {string} text @returns {void} */
function setText(selector, text) {
  document.querySelector(selector).textContent = text;
}

/** @param {string} selector @param {Point[][]} lines @param {string} unit @param {string} emptyText @returns {void} */
function drawChart(selector, lines, unit, emptyText) {
  const chart = document.querySelector(selector);
  chart.querySelector("h3 small").textContent = unit;
  chart.querySelectorAll(".legend dd").forEach((current, index) => {
    const value = lines[index].at(-1)?.value ?? null;
    current.textContent = value === null ? "–" : `${shortNumber.format(value)}${unit === "%" ? "" : " "}${unit}`;
  });

  const svg = chart.querySelector("svg");
  const { width, height } = svg.getBoundingClientRect();
  if (!width) return;
  const values = lines.flat().map((point) => point.value).filter((value) => value !== null);
  const top = roundUp(Math.max(0, ...values) || 10);
  const span = SPANS_SECONDS.find((seconds) => seconds >= (lines[0][0]?.age ?? 0)) ?? SPANS_SECONDS.at(-1);
  /** @type {Scales} */
  const scales = {
    x: (age) => width - MARGIN.right - (age / span) * (width - MARGIN.left - MARGIN.right),
    y: (value) => height - MARGIN.bottom - (value / top) * (height - MARGIN.top - MARGIN.bottom),
  };
  // The first line goes on top, and is the only one that is filled.
  svg.replaceChildren(...axes(scales, span, top), ...lines.map((line, index) => plot(line, index, scales)).reverse());
  if (values.length) return;
  svg.append(shape("text", { class: "empty", x: scales.x(span / 2), y: scales.y(top * 0.7) }, emptyText));
}

/** @param {number} value @returns {number} a round number that is no smaller, and whose half is round too */
export function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 3, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}

/** @param {Scales} scales @param {number} span @param {number} top @returns {SVGElement[]} */
function axes({ x, y }, span, top) {
  const levels = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: value ? "grid" : "axis", x1: x(span), x2: x(0), y1: y(value), y2: y(value) }),
    shape("text", { class: "end", x: x(span) - 7, y: y(value) + 4 }, shortNumber.format(value)),
  ]);
  const times = [span, (2 * span) / 3, span / 3, 0].map((age) =>
    shape("text", { class: age ? "" : "end", x: x(age), y: y(0) + 16 }, age ? `−${age} s` : "now"),
  );
  return [...levels, ...times];
}

/** @param {Point[]} points @param {number} index @param {Scales} scales @returns {SVGElement} */
function plot(points, index, { x, y }) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  const group = shape("g", { class: `series-${index}` });
  for (const run of runs.filter(({ length }) => length)) {
    const line = run.map(({ age, value }) => `${x(age).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    const area = `${x(run[0].age)},${y(0)} ${line} ${x(run.at(-1).age)},${y(0)}`;
    if (index === 0) group.append(shape("polygon", { points: area }));
    group.append(shape("polyline", { points: line }));
  }
  const newest = runs.at(-1).at(-1);
  if (newest) group.append(shape("circle", { cx: x(newest.age), cy: y(newest.value), r: 3 }));
  return group;
}

/** @param {string} tag @param {object} attributes @param {string} [text] @returns {SVGElement} */
export function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}
