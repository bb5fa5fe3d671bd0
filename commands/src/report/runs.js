"use strict";

// The runs' data, and the numbers that are derived from it.

const COLOURS = ["#2f6fde", "#e8710a", "#1a9e6c", "#c8439b", "#8259d9", "#b39200", "#0d9bb5", "#dc4446"];
const SOURCE = "valid_loss:";

const digits = (value, options) => value.toLocaleString("en", { maximumSignificantDigits: 5, ...options });
const compact = (value) => digits(value, { notation: "compact", maximumSignificantDigits: 4 });
const isExtreme = (value) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6);
const plain = (value) => (isExtreme(value) ? digits(value, { notation: "scientific" }).toLowerCase() : digits(value));
const whole = (value) => value.toLocaleString("en");

const runs = JSON.parse(document.getElementById("data").textContent);
const unpack = (series) => series.spans.map(([first, last, nulls, mean, low, high, stepOfHigh]) => (
  { first, last, step: (first + last) / 2, nulls, mean, low, high, stepOfHigh }));
for (const [index, run] of runs.entries()) {
  run.colour = COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 60% 50%)`;
  Object.entries(run.sources).forEach(([path, series]) => { run.series[SOURCE + path] = series; });
  Object.values(run.series).forEach((series) => { series.spans = unpack(series); });
  // An axis only rises, so a span's lowest and highest values are those of its first and last steps.
  for (const [name, series] of Object.entries(run.axes)) {
    run.axes[name] = unpack(series).flatMap((span) => [[span.first, span.low], [span.last, span.high]]);
  }
}
const spansOf = (run, field) => run.series[field]?.spans ?? [];
const valued = (spans) => spans.filter((span) => span.mean !== null);
const highest = (run, field) => Math.max(...valued(spansOf(run, field)).map((span) => span.high));

// A run's tokens or seconds at a step, between the nearest steps that the page knows.
function interpolate(points, step) {
  const after = points.findIndex(([at]) => at >= step);
  if (after < 0) return points.at(-1)[1];
  const [from, low] = points[after - 1] ?? [0, 0];
  const [to, high] = points[after];
  return to === from ? high : low + ((high - low) * (step - from)) / (to - from);
}

// Gives each span its `x`, in units of `axis`. It is NaN in a run that lacks the axis.
function place(axis) {
  for (const run of runs) {
    const points = run.axes[axis.field];
    const at = (step) => (axis.field === "step" ? step : points ? interpolate(points, step) / axis.unit : NaN);
    for (const span of Object.values(run.series).flatMap((series) => series.spans)) span.x = at(span.step);
  }
}

// Gives each span its `smooth`: an exponential moving average with `weight` for each step, without the bias of its start.
function smoothen(spans, weight) {
  let sum = 0;
  let share = 0;
  for (const span of valued(spans)) {
    const kept = weight ** (span.last - span.first + 1);
    sum = sum * kept + span.mean * (1 - kept);
    share = share * kept + (1 - kept);
    span.smooth = sum / share;
  }
}

