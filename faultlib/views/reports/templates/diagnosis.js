document.body.classList.add("has-scripts");
const table = document.getElementById("verdicts");
const filters = document.getElementById("filters");
const recordingRows = [...table.tBodies];

// Figures are compressed, and drawn when first opened, so that a thousand rows load quickly.
async function drawFigures(parent) {
  for (const container of parent.querySelectorAll("[data-figure]")) {
    if (!container.dataset.figure) continue;  // a concurrent call has drawn it
    const bytes = Uint8Array.from(atob(container.dataset.figure), c => c.charCodeAt(0));
    delete container.dataset.figure;
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const figure = await new Response(stream).json();
    container.style.height = `${figure.layout.height}px`;
    await Plotly.newPlot(container, figure.data, {template: plotOptions.template, ...figure.layout}, plotOptions.config);
  }
}

function showEvidence(row, isVisible) {
  if (!row.rows[2]) return;
  row.rows[2].hidden = !isVisible;
  if (isVisible) drawFigures(row);
}

function applyFilters() {
  const query = filters.querySelector("[type=search]").value.toLowerCase();
  const activeSelects = [...filters.querySelectorAll("select")].filter(select => select.value);
  // A datetime input's value is in milliseconds. The upper bound includes its whole minute.
  const isDate = filters.elements.from?.type === "datetime-local";
  const [from, to] = ["from", "to"].map(name => filters.elements[name]?.valueAsNumber / (isDate ? 1000 : 1));
  for (const row of recordingRows) {
    const time = Number(row.querySelector(".time")?.dataset.number);
    const isInRange = (isNaN(from) || time >= from) && (isNaN(to) || time <= to + (isDate ? 59.999 : 0));
    const matchesSelects = activeSelects.every(({name, value}) => row.querySelector(`[data-${name}]`).dataset[name] === value);
    const text = [...row.rows[0].cells, row.rows[1]].map(cell => cell.textContent).join(" ");
    row.hidden = !(isInRange && matchesSelects && text.toLowerCase().includes(query));
  }
  const count = recordingRows.filter(row => !row.hidden).length;
  filters.querySelector("output").value = count < recordingRows.length ? `${count} of ${recordingRows.length}` : "";
}

// Clicks cycle through ascending, descending and the original order. Empty cells come last.
function sortRows(heading) {
  const next = {ascending: "descending", descending: null}[heading.ariaSort ?? "none"];
  const direction = next === undefined ? "ascending" : next;
  for (const other of heading.parentElement.cells) other.ariaSort = other === heading ? direction : null;
  const collator = new Intl.Collator(undefined, {numeric: true});
  const sign = direction === "ascending" ? 1 : -1;
  const cells = recordingRows.map(row => row.rows[0].cells[heading.cellIndex]);
  const keys = cells.map((cell, i) => ({row: recordingRows[i], text: cell.textContent, number: Number(cell.dataset.number)}));
  if (direction) {
    keys.sort((a, b) => !a.text - !b.text || sign * (a.number - b.number || collator.compare(a.text, b.text)));
  }
  table.append(...keys.map(key => key.row));
}

function revealTarget(target) {
  if (target.matches("details")) {
    target.open = true;
  } else if (target.matches("tbody")) {
    filters.reset();
    applyFilters();
    showEvidence(target, true);
  }
}

for (const row of recordingRows) row.rows[0].onclick = () => showEvidence(row, row.rows[2]?.hidden);
for (const heading of table.tHead.rows[0].cells) heading.onclick = () => sortRows(heading);
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = () => revealTarget(document.querySelector(link.hash));
}
for (const details of document.querySelectorAll("details.trend")) {
  details.ontoggle = () => details.open && drawFigures(details);
  if (details.open) drawFigures(details);
}
filters.oninput = applyFilters;
filters.onsubmit = event => event.preventDefault();
// Plotly does not resize its figures for printing.
for (const [event, width] of [["beforeprint", 680], ["afterprint", null]]) {
  addEventListener(event, () => {
    for (const plot of document.querySelectorAll(".js-plotly-plot")) Plotly.relayout(plot, {width});
  });
}
showEvidence(recordingRows[0], true);
