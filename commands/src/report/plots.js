// Drawing the plots, and following the pointer over them.

const MARGIN = { left: 58, right: 18, top: 14, bottom: 24 };
const tip = document.getElementById("tip");
// What the reader has chosen. `zoom` is a range of the x axis.
const view = { axis: null, smoothing: 0, zoom: null };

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
  const smoothing = plot.isExact || plot.hasDots ? 0 : view.smoothing;
  smoothen(spansOf(run, plot.field), smoothing);
  const group = add(plot.svg, "g", { color: run.colour, class: smoothing > 0 ? "smoothed" : "" });
  const point = (at, value) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`;
  const path = (name, parts) => parts.length > 0 && add(group, "path", { class: name, d: parts.join("") });
  const line = (stretch, key) => stretch.map((span) => point(span.x, span[key])).join(" ");
  const parts = stretches(spans);
  const banded = parts.filter((part) => part.some((span) => span.low < span.high));
  path("range", banded.map((part) => `M${line(part, "high")} ${line([...part].reverse(), "low")}Z`));
  path("raw", smoothing > 0 ? parts.map((part) => `M${line(part, "mean")}`) : []);
  path("mean", parts.map((part) => `M${line(part, "smooth")}`));
  const dotted = parts.filter((part) => part.length === 1 || (plot.hasDots && spans.length <= 60)).flat();
  path("dots", dotted.map((span) => `M${point(span.x, span.mean)}h0`));
  // A figure that a run never has, such as MFU on a CPU, is no fault.
  const isExpected = plot.field === "loss" || valued(spansOf(run, plot.field)).length > 0;
  const faulty = spans.filter((span) => isExpected && span.nulls > 0);
  path("nulls", faulty.map((span) => `M${(x(span.x) - 3).toFixed(1)},4l6,6m0,-6l-6,6`));
}

function draw(plot, [first, last]) {
  const { svg } = plot;
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const inView = (run) => spansOf(run, plot.field).filter((span) => span.x >= first && span.x <= last);
  plot.shown = runs.filter((run) => !run.isHidden).map((run) => [run, inView(run)]);
  plot.xAt = (pixel) => first + ((last - first) * (pixel - left)) / (right - left);
  const x = (at) => left + ((right - left) * (at - first)) / (last - first);
  const { y, marks } = valueAxis(plot, plot.shown.flatMap(([, spans]) => valued(spans)), bottom, MARGIN.top);

  svg.replaceChildren();
  for (const mark of marks) {
    const at = y(mark * plot.unit);
    add(svg, "line", { class: "rule", x1: left, x2: right, y1: at, y2: at });
    add(svg, "text", { x: left - 8, y: at + 4, "text-anchor": "end" }, plot.format(mark + 0));
  }
  const isTime = view.axis.field === "seconds";
  const label = isTime ? plain : first > 0 && view.axis.field === "step" ? whole : compact;
  for (const tick of ticks(first, last, Math.max(2, Math.round(width / 100)), isTime ? 0 : 1)) {
    add(svg, "line", { class: "rule", x1: x(tick), x2: x(tick), y1: MARGIN.top, y2: bottom + 4 });
    add(svg, "text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, label(tick));
  }
  svg.setAttribute("aria-label", `${plot.title}, by ${view.axis.name.toLowerCase()}`);
  plot.shown.forEach(([run, spans]) => drawRun(plot, run, spans, x, y));
  plot.cursor = add(svg, "rect", { class: "cursor", y: MARGIN.top, height: bottom - MARGIN.top, width: 0 });
}

function drawAll() {
  const visible = runs.filter((run) => !run.isHidden).flatMap((run) => Object.values(run.series));
  const ends = visible.flatMap(({ spans }) => [spans[0].x, spans.at(-1).x]).filter(Number.isFinite);
  const last = Math.max(0, ...ends);
  // The axis starts at 0, unless the runs are branches that start far from it.
  const least = Math.min(last, ...ends);
  const first = least > last / 4 && least < last ? least : 0;
  plots.forEach((plot) => draw(plot, view.zoom ?? [first, last || 1]));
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

function showTip(plot, event, at) {
  tip.replaceChildren();
  for (const [run, spans] of plot.shown.filter(([, spans]) => spans.length > 0)) {
    const nearest = spans.reduce((a, b) => (Math.abs(b.x - at) < Math.abs(a.x - at) ? b : a));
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
  const svg = (plot.svg = add(section, "svg", { role: "img" }));
  const pixel = (event) => event.clientX - svg.getBoundingClientRect().left;
  let pressed = null;
  svg.onpointerdown = (event) => { pressed = pixel(event); };
  svg.onpointermove = (event) => {
    const [from, to] = [pressed ?? pixel(event), pixel(event)];
    plot.cursor.setAttribute("x", Math.min(from, to));
    plot.cursor.setAttribute("width", Math.max(1, Math.abs(to - from)));
    showTip(plot, event, plot.xAt(to));
  };
  svg.onpointerup = (event) => {
    const [from, to] = [pressed ?? pixel(event), pixel(event)].sort((a, b) => a - b);
    pressed = null;
    if (to - from < 5) return;
    const first = Math.max(0, plot.xAt(from));
    const least = view.axis.field === "seconds" ? 1e-3 : 1;
    view.zoom = [first, Math.max(first + least, plot.xAt(to))];
    drawAll();
  };
  svg.onpointerleave = () => { [pressed, tip.hidden] = [null, true]; plot.cursor.setAttribute("width", 0); };
  svg.ondblclick = () => { view.zoom = null; drawAll(); };
}

