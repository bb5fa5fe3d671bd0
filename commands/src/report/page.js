// The page's tables, its legend and controls, and its list of plots.

const MIB = 2 ** 20;
const memory = runs.some((run) => highest(run, "peak_memory_bytes") >= 1024 * MIB)
  ? { name: "GiB", unit: 1024 * MIB } : { name: "MiB", unit: MIB };

const longest = Math.max(0, ...runs.map((run) => run.seconds ?? 0));
const time = longest >= 7200 ? { name: "Hours", unit: 3600 }
  : longest >= 120 ? { name: "Minutes", unit: 60 } : { name: "Seconds", unit: 1 };
const axes = [
  { field: "step", name: "Steps", unit: 1 },
  { field: "tokens", name: "Tokens", unit: 1 },
  { field: "seconds", ...time },
].filter(({ field }) => field === "step" || runs.some((run) => field in run.axes));

// A source is named by its last part, if that tells it from the others.
const paths = [...new Set(runs.flatMap((run) => Object.keys(run.sources)))];
const lastPart = (path) => path.split("/").findLast(Boolean) ?? path;
const nameOf = new Set(paths.map(lastPart)).size === paths.length ? lastPart : (path) => path;

// A plot shows `value / unit`. One that starts `fromZero` does not magnify noise.
// One that `isExact` or `hasDots` is never smoothed.
const plots = [
  { field: "loss", title: "Loss" },
  { field: "valid_loss", title: "Validation loss", hasDots: true },
  ...paths.map((path) => ({ field: SOURCE + path, title: `Validation loss: ${nameOf(path)}`, hasDots: true })),
  { field: "distill_loss", title: "Distillation loss" },
  { field: "z_loss", title: "z-loss" },
  { field: "aux_loss", title: "Balancing loss" },
  { field: "grad_norm", title: "Gradient norm", isLog: true },
  { field: "lr", title: "Learning rate", fromZero: true, isExact: true },
  { field: "tokens_per_s", title: "Tokens per second", fromZero: true, format: compact },
  { field: "mfu", title: "MFU, %", fromZero: true, unit: 0.01 },
  { field: "peak_memory_bytes", title: `Peak memory, ${memory.name}`, fromZero: true, unit: memory.unit, isExact: true },
  { field: "expert_load", title: "Busiest expert, over the mean", fromZero: true },
].map((plot) => ({ unit: 1, format: plain, ...plot })).filter(({ field }) => (
  field === "loss" || runs.some((run) => valued(spansOf(run, field)).length > 0)));

function setShown(run, isShown) {
  run.isHidden = !isShown;
  run.box.checked = isShown;
  run.button.setAttribute("aria-pressed", isShown);
}

function addName(parent, run) {
  add(parent, "span", { class: "swatch" }).style.background = run.colour;
  parent.append(run.name);
}

function addSummary() {
  const shown = (value, format) => (Number.isFinite(value) ? format(value) : "–");
  const median = (spans) => spans.map((span) => span.mean).sort((a, b) => a - b)[spans.length >> 1];
  const columns = {
    "Parameters": (run) => shown(run.parameters, whole),
    "State": (run) => run.state ?? "–",
    "Step": (run) => shown(run.step, whole),
    "Tokens": (run) => shown(run.tokens, compact),
    [time.name]: (run) => shown(run.seconds, (seconds) => compact(seconds / time.unit)),
    "Last loss": (run) => shown(run.series.loss?.last, plain),
    "Last validation loss": (run) => shown(run.series.valid_loss?.last, plain),
    "Median tokens/s": (run) => shown(median(valued(spansOf(run, "tokens_per_s"))), compact),
    [`Peak memory, ${memory.name}`]: (run) => shown(highest(run, "peak_memory_bytes") / memory.unit, compact),
  };
  const head = add(document.querySelector("#summary thead"), "tr");
  ["Run", ...Object.keys(columns)].forEach((title) => add(head, "th", {}, title));
  for (const run of runs) {
    const row = add(document.querySelector("#summary tbody"), "tr");
    run.box = addCheckbox(add(row, "td"), run.name, true, (isShown) => setShown(run, isShown));
    run.box.style.accentColor = run.colour;
    Object.values(columns).forEach((cell) => add(row, "td", {}, cell(run)));
  }
}

// A default that follows from another key, such as a tenth of a rate, may end in a rounding error.
const rounded = (value) => (/^\d+\.\d{15,}$/.test(value) ? String(Number(Number(value).toPrecision(14))) : value);

function addDifferences() {
  const section = document.getElementById("differences");
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.keys)))].sort();
  if (keys.length === 0) return section.remove();
  const head = add(section.querySelector("thead"), "tr");
  ["Run", ...keys].forEach((title) => add(head, "th", {}, title));
  for (const run of runs) {
    const row = add(section.querySelector("tbody"), "tr");
    addName(add(row, "td"), run);
    keys.forEach((key) => add(row, "td", {}, Object.hasOwn(run.keys, key) ? rounded(run.keys[key]) : "–"));
  }
}

function addLegend() {
  for (const run of runs) {
    run.button = add(document.getElementById("legend"), "button", { "aria-pressed": true });
    addName(run.button, run);
    run.button.onclick = () => { setShown(run, Boolean(run.isHidden)); drawAll(); };
  }
}

function addControls() {
  const choice = document.getElementById("axis");
  axes.forEach((axis) => add(choice, "option", { value: axis.field }, axis.name));
  const chooseAxis = () => {
    view.axis = axes[choice.selectedIndex];
    view.zoom = null;
    place(view.axis);
  };
  const slider = document.getElementById("smoothing");
  const chooseSmoothing = () => {
    view.smoothing = 1 - 10 ** -slider.value;
    document.querySelector("output").textContent = digits(view.smoothing, { maximumSignificantDigits: 3 });
  };
  choice.onchange = () => { chooseAxis(); drawAll(); };
  slider.oninput = () => { chooseSmoothing(); drawAll(); };
  chooseAxis();
  chooseSmoothing();
}

document.title = `${runs.map((run) => run.name).join(", ")}: training report`;
addSummary();
addDifferences();
addLegend();
addControls();
plots.forEach(addPlot);
drawAll();
addEventListener("resize", drawAll);
