const curves = JSON.parse(document.getElementById("curves-data").textContent);
const controls = document.getElementById("curve-controls").elements;
const explorer = document.getElementById("explorer-controls").elements;
const charts = [...document.querySelectorAll(".chart")];
const style = {
  showlegend: false,
  margin: { t: 12, r: 12, b: 44, l: 56 },
  font: { family: "system-ui, sans-serif", size: 12 },
  hoverlabel: { namelength: -1 },
};
const options = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "resetScale2d"]] };
const DASHES = ["solid", "dash", "dashdot"]; // distinguish arms when there are more arms than colors
const MAX_SPARSE_POINTS = 30;

function decodeArray(index) {
  const bytes = Uint8Array.from(atob(curves.arrays[index]), (character) => character.charCodeAt(0));
  return [...new Float32Array(bytes.buffer)];
}

// A centered moving average. Its window narrows toward both ends, so the first and last values do not change.
function smoothValues(values, maxRadius) {
  return values.map((value, index) => {
    const radius = Math.min(maxRadius, index, values.length - 1 - index);
    const window = values.slice(index - radius, index + radius + 1).filter(Number.isFinite);
    return Number.isFinite(value) ? window.reduce((sum, item) => sum + item) / window.length : value;
  });
}

// The range follows the lines. Bands extend it by at most half, and `clipsSpikes` leaves out rare extreme values.
function computeRange(lines, bounds, clipsSpikes) {
  const sortValues = (key) => Float64Array.from(lines.flatMap((line) => line[key])).sort();
  const [smoothed, sorted] = [sortValues("mean"), sortValues("raw")];
  let [low, high] = [smoothed[0], smoothed.at(-1)];
  const tail = Math.floor(sorted.length / 25);
  const spread = sorted.at(-1 - tail) - sorted[tail];
  if (clipsSpikes && spread > 0) {
    [low, high] = [Math.max(low, sorted[tail] - 2 * spread), Math.min(high, sorted.at(-1 - tail) + 2 * spread)];
    const ends = lines.flatMap(({ raw }) => [raw[0], raw.at(-1)]);
    [low, high] = [Math.min(low, ...ends), Math.max(high, ...ends)];
  }
  if (!(high > low)) return undefined;
  const margin = (high - low) / 2;
  const finiteBounds = bounds.filter(Number.isFinite);
  const bottom = Math.max(low - margin, finiteBounds.reduce((a, b) => Math.min(a, b), low));
  const top = Math.min(high + margin, finiteBounds.reduce((a, b) => Math.max(a, b), high));
  return [bottom - (top - bottom) / 20, top + (top - bottom) / 20];
}

function buildCurveChart(metric, axis, isLogarithmic = false, clipsSpikes = !metric.is_fraction) {
  const [data, lines, bounds, untrainedScores] = [[], [], [], new Set()];
  const checkboxes = document.querySelectorAll(".legend input");
  let maxX = 0;
  for (const curve of metric.curves.filter(({ arm }) => checkboxes[arm].checked)) {
    const { name, color, dash } = curves.arms[curve.arm];
    const [x, raw] = [curve[axis], curve.mean].map(decodeArray);
    const isSparse = x.length <= MAX_SPARSE_POINTS;
    const radius = isSparse ? 0 : Math.round((controls.smoothing.value * x.length) / 200);
    const [mean, low, high] = [raw, decodeArray(curve.low), decodeArray(curve.high)].map((y) => smoothValues(y, radius));
    const band = [...x.keys()].filter((index) => Number.isFinite(low[index]));
    const background = { mode: "lines", hoverinfo: "skip" };
    if (band.length) {
      const outline = (lower, upper) => [...band.map((i) => upper[i]), ...band.map((i) => lower[i]).reverse()];
      const y = outline(isLogarithmic ? low.map((value, i) => Math.max(value, mean[i] / 10)) : low, high);
      data.unshift({ ...background, x: outline(x, x), y, mode: "none", fill: "toself", fillcolor: `${color}22` });
    } else if (radius) {
      data.unshift({ ...background, x, y: raw, line: { color, width: 1 }, opacity: 0.25 });
    }
    const line = { color, dash: DASHES[dash % DASHES.length], width: 2 };
    data.push({ name, x, y: mean, line, marker: { size: 5 }, mode: isSparse ? "lines+markers" : "lines" });
    lines.push({ mean, raw });
    bounds.push(...low, ...high, ...(band.length ? [] : raw));
    maxX = Math.max(maxX, x.at(-1));
    if (metric.is_held_out && decodeArray(curve.step)[0] === 0) untrainedScores.add(mean[0]);
  }
  const shapes = [...untrainedScores].slice(0, untrainedScores.size === 1 && !isLogarithmic ? 1 : 0).map((y) => ({
    ...{ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: "#777", dash: "dot", width: 1 } },
    label: { text: "untrained", textposition: "end", font: { size: 11, color: "#777" } },
  }));
  const xaxis = { title: { text: curves.axes[axis] }, zeroline: false, hoverformat: ",.6~r" };
  if (axis === "step" && maxX < 8) xaxis.dtick = 1;
  const yaxis = { title: { text: metric.label }, zeroline: false, exponentformat: "e", hoverformat: ".4~g" };
  if (metric.is_fraction) Object.assign(yaxis, { tickformat: ".2~%", hoverformat: ".1%" });
  Object.assign(yaxis, isLogarithmic ? { type: "log" } : { range: computeRange(lines, bounds, clipsSpikes) });
  return { data, layout: { xaxis, yaxis, shapes } };
}

function buildChart(chart) {
  if (chart.id === "explorer") {
    const { metric, axis, logarithmic, spikes } = explorer;
    return buildCurveChart(curves.metrics[metric.value], axis.value, logarithmic.checked, spikes.checked);
  }
  if (chart.dataset.axis) return buildCurveChart(curves.metrics[chart.dataset.metric], chart.dataset.axis);
  return JSON.parse(chart.nextElementSibling.textContent);
}

function drawChart(chart) {
  const { data, layout } = buildChart(chart);
  for (const axis of [layout.xaxis, layout.yaxis]) Object.assign(axis, { automargin: true, gridcolor: "#eee" });
  Plotly.react(chart, data, { ...style, ...layout }, options);
}

// A large sweep has thousands of lines, so each chart is drawn only when it approaches the viewport.
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) {
      observer.unobserve(target);
      drawChart(target);
    }
  }
}, { rootMargin: "1200px" });

const scheduleCharts = () => charts.forEach((chart) => observer.observe(chart));
scheduleCharts();
document.getElementById("curve-controls").addEventListener("change", scheduleCharts);
document.getElementById("explorer-controls").addEventListener("change", () => drawChart(document.getElementById("explorer")));
addEventListener("beforeprint", () => charts.forEach(drawChart));
