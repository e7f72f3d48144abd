// The rollout browser. Text from a run is only ever assigned to `textContent`.
const runs = JSON.parse(document.getElementById("rollouts-data").textContent);
const filters = document.getElementById("rollout-filters");
const moreButton = document.getElementById("more-rollouts");
const PAGE_SIZE = 20;
let shownCount = PAGE_SIZE;

function appendElement(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function formatNumber(value) {
  return value == null ? "–" : String(Number(value.toPrecision(3)));
}

function isInRange(value, minInput, maxInput) {
  const isAbove = minInput.value === "" || (value != null && value >= minInput.valueAsNumber);
  return isAbove && (maxInput.value === "" || (value != null && value <= maxInput.valueAsNumber));
}

// A reward is rounded first, because a sum such as 0.1 + 0.2 would fail an inclusive bound of 0.3.
function selectRows() {
  const { run, minStep, maxStep, minReward, maxReward, verdict, status, text, order } = filters.elements;
  const query = text.value.toLowerCase();
  const rows = runs[run.selectedIndex].rows.filter((row) =>
    isInRange(row.step, minStep, maxStep) &&
    isInRange(row.reward && Number(row.reward.toPrecision(6)), minReward, maxReward) &&
    (!verdict.value || row.verdict === verdict.value) &&
    (!status.value || row.status === status.value) &&
    `${row.question}\n${row.completion}`.toLowerCase().includes(query));
  const [column, sign] = order.value.split(" ");
  return rows.sort((a, b) => (a[column] == null) - (b[column] == null) || sign * (a[column] - b[column]));
}

function appendRow(body, row, previous) {
  if (row.step !== previous?.step || row.group !== previous.group) {
    const heading = appendElement(appendElement(body, "tr", "", "group"), "td", row.question, "question");
    heading.colSpan = 6;
    if (row.answer != null) appendElement(heading, "b", ` Reference: ${row.answer}`);
  }
  const line = appendElement(body, "tr", "", "rollout");
  const isTrained = (row.status ?? "trained") === "trained";
  const cells = [row.step, formatNumber(row.reward), isTrained ? formatNumber(row.advantage) : row.status];
  for (const text of [...cells, row.verdict ?? "–", row.tokens ?? "–"]) appendElement(line, "td", text, "nowrap");
  const cell = appendElement(line, "td");
  appendElement(cell, "pre", row.completion);
  const scores = Object.keys(row).filter((name) => name.startsWith("rewards/"));
  const details = scores.map((name) => `${name.slice("rewards/".length)} ${formatNumber(row[name])}`);
  const summary = [...details, ...(row.truncated ? ["truncated"] : [])].join(", ");
  if (row.extra) {
    const container = appendElement(cell, "details", "", "caption");
    appendElement(container, "summary", summary);
    appendElement(container, "pre", row.extra);
  } else {
    appendElement(cell, "div", summary, "caption");
  }
}

function showRollouts() {
  const [rows, body] = [selectRows(), document.getElementById("rollout-rows")];
  const allRows = runs[filters.elements.run.selectedIndex].rows;
  const steps = [...new Set(allRows.map((row) => row.step))];
  body.replaceChildren();
  rows.slice(0, shownCount).forEach((row, index) => appendRow(body, row, rows[index - 1]));
  moreButton.hidden = rows.length <= shownCount;
  document.getElementById("rollout-count").textContent =
    `${rows.length} of ${allRows.length} completions match. The sample is from steps ${steps.join(", ")}.`;
}

for (const name of ["verdict", "status"]) {
  const values = new Set(runs.flatMap((run) => run.rows.map((row) => row[name])).filter(Boolean));
  for (const value of [...values].sort()) filters.elements[name].add(new Option(value, value));
}
filters.addEventListener("input", () => {
  shownCount = PAGE_SIZE;
  showRollouts();
});
moreButton.addEventListener("click", () => {
  shownCount += 5 * PAGE_SIZE;
  showRollouts();
});
showRollouts();
