"use strict";

const COLOURS = ["#2f6fde", "#e8710a", "#1a9e6c", "#c8439b", "#8259d9", "#b39200", "#0d9bb5", "#dc4446"];
const MARGIN = { left: 58, right: 18, top: 14, bottom: 24 };
const MIB = 2 ** 20;

const digits = (value, options) => value.toLocaleString("en", { maximumSignificantDigits: 5, ...options });
const compact = (value) => digits(value, { notation: "compact", maximumSignificantDigits: 4 });
const isExtreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6);
const plain = (value) => (isExtreme(value) ? digits(value, { notation: "scientific" }).toLowerCase() : digits(value));
const whole = (value) => value.toLocaleString("en");

const runs = JSON.parse(document.getElementById("data").textContent);
for (const [index, run] of runs.entries()) {
  run.colour = COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 60% 50%)`;
  for (const series of Object.values(run.series)) {
    series.spans = series.spans.map(([first, last, nulls, mean, low, high, stepOfHigh]) => (
      { first, last, step: (first + last) / 2, nulls, mean, low, high, stepOfHigh }));
  }
}
const spansOf = (run, field) => run.series[field]?.spans ?? [];
const valued = (spans) => spans.filter((span) => span.mean !== null);
const highest = (run, field) => Math.max(...valued(spansOf(run, field)).map((span) => span.high));
const memory = runs.some((run) => highest(run, "peak_memory_bytes") >= 1024 * MIB)
  ? { name: "GiB", unit: 1024 * MIB } : { name: "MiB", unit: MIB };

// A plot shows `value / unit`. One that starts `fromZero` does not magnify noise.
const plots = [
  { field: "loss", title: "Loss" },
  { field: "valid_loss", title: "Validation loss", hasDots: true },
  { field: "grad_norm", title: "Gradient norm", isLog: true },
  { field: "lr", title: "Learning rate", fromZero: true },
  { field: "tokens_per_s", title: "Tokens per second", fromZero: true, format: compact },
  { field: "mfu", title: "MFU, %", fromZero: true, unit: 0.01 },
  { field: "peak_memory_bytes", title: `Peak memory, ${memory.name}`, fromZero: true, unit: memory.unit },
  { field: "expert_load", title: "Busiest expert, over the mean", fromZero: true },
].map((plot) => ({ unit: 1, format: plain, ...plot })).filter(({ field }) => (
  field === "loss" || runs.some((run) => valued(spansOf(run, field)).length > 0)));
const tip = document.getElementById("tip");
let zoom = null;

// Every element is made here, so that no text is ever read as markup.
function add(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return parent.appendChild(element);
}

function addCheckbox(parent, text, isChecked, change) {
  const label = add(parent, "label");
  const box = add(label, "input", { type: "checkbox" });
  box.checked = isChecked;
  box.onchange = () => { change(box.checked); drawAll(); };
  label.append(text);
  return box;
}

function addSummary() {
  const shown = (value, format) => (Number.isFinite(value) ? format(value) : "–");
  const median = (spans) => spans.map((span) => span.mean).sort((a, b) => a - b)[spans.length >> 1];
  const columns = {
    "State": (run) => run.state ?? "–",
    "Step": (run) => shown(run.step, whole),
    "Tokens": (run) => shown(run.tokens, compact),
    "Last loss": (run) => shown(run.series.loss?.last, plain),
    "Last validation loss": (run) => shown(run.series.valid_loss?.last, plain),
    "Median tokens/s": (run) => shown(median(valued(spansOf(run, "tokens_per_s"))), compact),
    [`Peak memory, ${memory.name}`]: (run) => shown(highest(run, "peak_memory_bytes") / memory.unit, compact),
  };
  const head = add(document.querySelector("thead"), "tr");
  ["Run", ...Object.keys(columns)].forEach((title) => add(head, "th", {}, title));
  for (const run of runs) {
    const row = add(document.querySelector("tbody"), "tr");
    addCheckbox(add(row, "td"), run.name, true, (is) => { run.isHidden = !is; }).style.accentColor = run.colour;
    Object.values(columns).forEach((cell) => add(row, "td", {}, cell(run)));
  }
}

// About `count` round numbers from `low` to `high`, at least `least` apart.
function ticks(low, high, count, least = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10));
  const all = Array.from({ length: count + 1 }, (_, index) => (Math.ceil(low / gap) + index) * gap);
  return all.filter((tick) => tick <= high);
}

// Maps values to pixels between `bottom` and `top`, with room for every extreme.
function valueAxis(plot, spans, bottom, top) {
  const scaled = (value) => (plot.isLog ? Math.log10(value / plot.unit) : value / plot.unit);
  const values = spans.flatMap((span) => [span.low, span.high]).map(scaled).filter(Number.isFinite);
  const fromZero = plot.fromZero && !plot.isLog;
  let low = values.reduce((a, b) => Math.min(a, b), fromZero ? 0 : values[0] ?? 0);
  let high = values.reduce((a, b) => Math.max(a, b), low);
  const room = (high - low) * 0.05 || Math.abs(high) * 0.05 || 1;
  [low, high] = [fromZero ? low : low - room, high + room];
  const marks = !plot.isLog ? ticks(low, high, 6)
    : high - low > 2 ? ticks(low, high, 6, 1).map((power) => 10 ** power)
    : high - low < 0.7 ? ticks(10 ** low, 10 ** high, 6)
    : [0, 1, 2].flatMap((up) => [1, 2, 5].map((factor) => factor * 10 ** (Math.floor(low) + up)));
  // What has no logarithm lies on the floor.
  const y = (value) => bottom + (top - bottom) * (scaled(value) > low ? (scaled(value) - low) / (high - low) : 0);
  return { y, marks: marks.filter((mark) => scaled(mark * plot.unit) >= low && scaled(mark * plot.unit) <= high) };
}

// The stretches of spans between those that have no value.
function stretches(spans) {
  const all = [[]];
  spans.forEach((span) => (span.mean === null ? all.push([]) : all.at(-1).push(span)));
  return all.filter((stretch) => stretch.length > 0);
}

function drawRun(plot, run, spans, x, y) {
  const group = add(plot.svg, "g", { color: run.colour });
  const point = (step, value) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`;
  const path = (name, parts) => parts.length > 0 && add(group, "path", { class: name, d: parts.join("") });
  const line = (stretch, key) => stretch.map((span) => point(span.step, span[key])).join(" ");
  const parts = stretches(spans);
  const banded = parts.filter((part) => part.some((span) => span.low < span.high));
  path("range", banded.map((part) => `M${line(part, "high")} ${line([...part].reverse(), "low")}Z`));
  path("mean", parts.map((part) => `M${line(part, "mean")}`));
  const dotted = parts.filter((part) => part.length === 1 || (plot.hasDots && spans.length <= 60)).flat();
  path("dots", dotted.map((span) => `M${point(span.step, span.mean)}h0`));
  // A figure that a run never has, such as MFU on a CPU, is no fault.
  const isExpected = plot.field === "loss" || valued(spansOf(run, plot.field)).length > 0;
  const faulty = spans.filter((span) => isExpected && span.nulls > 0);
  path("nulls", faulty.map((span) => `M${(x(span.step) - 3).toFixed(1)},4l6,6m0,-6l-6,6`));
}

function draw(plot, [first, last]) {
  const { svg } = plot;
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const inView = (run) => spansOf(run, plot.field).filter((span) => span.step >= first && span.step <= last);
  plot.shown = runs.filter((run) => !run.isHidden).map((run) => [run, inView(run)]);
  plot.stepAt = (pixel) => first + ((last - first) * (pixel - left)) / (right - left);
  const x = (step) => left + ((right - left) * (step - first)) / (last - first);
  const { y, marks } = valueAxis(plot, plot.shown.flatMap(([, spans]) => valued(spans)), bottom, MARGIN.top);

  svg.replaceChildren();
  for (const mark of marks) {
    const at = y(mark * plot.unit);
    add(svg, "line", { class: "rule", x1: left, x2: right, y1: at, y2: at });
    add(svg, "text", { x: left - 8, y: at + 4, "text-anchor": "end" }, plot.format(mark + 0));
  }
  for (const step of ticks(first, last, Math.max(2, Math.round(width / 100)), 1)) {
    add(svg, "line", { class: "rule", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom + 4 });
    add(svg, "text", { x: x(step), y: height - 6, "text-anchor": "middle" }, (first > 0 ? whole : compact)(step));
  }
  plot.shown.forEach(([run, spans]) => drawRun(plot, run, spans, x, y));
  plot.cursor = add(svg, "rect", { class: "cursor", y: MARGIN.top, height: bottom - MARGIN.top, width: 0 });
}

function drawAll() {
  const visible = runs.filter((run) => !run.isHidden).flatMap((run) => Object.values(run.series));
  const steps = visible.flatMap(({ spans }) => [spans[0].first, spans.at(-1).last]);
  const first = Math.max(0, Math.min(...steps, steps[0] ?? 0) - 1);
  plots.forEach((plot) => draw(plot, zoom ?? [first, Math.max(first + 1, ...steps)]));
}

function describe(plot, span) {
  const value = (number) => plot.format(number / plot.unit);
  const mean = span.mean === null ? "no value" : value(span.mean);
  if (span.first === span.last) return `${mean} at step ${whole(span.first)}`;
  const steps = `in steps ${whole(span.first)} to ${whole(span.last)}`;
  if (span.mean === null) return `${mean} ${steps}`;
  const missing = span.nulls > 0 ? `; ${whole(span.nulls)} missing` : "";
  return `${mean} ${steps}; highest ${value(span.high)} at ${whole(span.stepOfHigh)}${missing}`;
}

function showTip(plot, event, step) {
  tip.replaceChildren();
  for (const [run, spans] of plot.shown.filter(([, spans]) => spans.length > 0)) {
    const nearest = spans.reduce((a, b) => (Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a));
    const line = add(tip, "div");
    add(line, "b", {}, run.name).style.color = run.colour;
    line.append(` ${describe(plot, nearest)}`);
  }
  tip.hidden = !tip.hasChildNodes();
  tip.style.left = "0";
  const isLeft = event.clientX < innerWidth / 2;
  tip.style.left = `${Math.max(0, isLeft ? event.clientX + 14 : event.clientX - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 14, innerHeight - tip.offsetHeight))}px`;
}

function addPlot(plot) {
  const section = add(document.querySelector("main"), "section", { id: plot.field });
  const header = add(section, "header");
  add(header, "h2", {}, plot.title);
  addCheckbox(header, " log", Boolean(plot.isLog), (is) => { plot.isLog = is; });
  const svg = (plot.svg = add(section, "svg", { role: "img", "aria-label": `${plot.title}, by step` }));
  const pixel = (event) => event.clientX - svg.getBoundingClientRect().left;
  let pressed = null;
  svg.onpointerdown = (event) => { pressed = pixel(event); };
  svg.onpointermove = (event) => {
    const [from, to] = [pressed ?? pixel(event), pixel(event)];
    plot.cursor.setAttribute("x", Math.min(from, to));
    plot.cursor.setAttribute("width", Math.max(1, Math.abs(to - from)));
    showTip(plot, event, plot.stepAt(to));
  };
  svg.onpointerup = (event) => {
    const [from, to] = [pressed ?? pixel(event), pixel(event)].sort((a, b) => a - b);
    pressed = null;
    if (to - from < 5) return;
    const first = Math.max(0, Math.floor(plot.stepAt(from)));
    zoom = [first, Math.max(first + 1, Math.ceil(plot.stepAt(to)))];
    drawAll();
  };
  svg.onpointerleave = () => { [pressed, tip.hidden] = [null, true]; plot.cursor.setAttribute("width", 0); };
  svg.ondblclick = () => { zoom = null; drawAll(); };
}

document.title = `${runs.map((run) => run.name).join(", ")}: training report`;
addSummary();
plots.forEach(addPlot);
drawAll();
addEventListener("resize", drawAll);
