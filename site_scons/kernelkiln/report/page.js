// Draws the tables of tables.py a part at a time, so that the page opens at once however large the build was.
const FIRST_ROWS = 15, MORE_ROWS = 200, MOST_CHARACTERS = 140;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function showSeconds(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return `${Math.floor(Math.round(seconds) / 60)} min ${String(Math.round(seconds) % 60).padStart(2, "0")} s`;
}

function showBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${bytes} B`;
}

function drawSteps(cell, steps) {
  const bar = add(cell, "div", { className: "steps" }), whole = Object.values(steps).reduce((a, b) => a + b, 0);
  for (const step of Object.keys(colours).filter(step => step in steps)) {
    const part = add(bar, "div", { title: `${step}: ${showSeconds(steps[step])}` });
    Object.assign(part.style, { background: colours[step], width: `${100 * steps[step] / whole}%` });
  }
}

function drawText(cell, text) {
  const half = MOST_CHARACTERS / 2;
  cell.textContent = text.length > MOST_CHARACTERS ? `${text.slice(0, half)}\u2026${text.slice(-half)}` : text;
  if (text.length <= MOST_CHARACTERS) return;
  cell.classList.add("folded");
  cell.title = "Click to show the full text";
  cell.onclick = () => { cell.textContent = text; };
}

function drawCell(row, kind, value) {
  const cell = add(row, "td", { className: kind === "text" ? "text" : "number" });
  if (value === null) cell.textContent = "unknown";
  else if (kind === "steps") drawSteps(cell, value);
  else if (kind === "text") drawText(cell, value);
  else cell.textContent = kind === "seconds" ? showSeconds(value) : kind === "bytes" ? showBytes(value) : value;
}

function compare(first, second) {
  return (first > second) - (first < second);
}

function drawTable(section, columns, allRows) {
  const kinds = Object.values(columns);
  const filter = add(section, "input", { type: "search", placeholder: "Filter", hidden: allRows.length <= FIRST_ROWS });
  const table = add(add(section, "div", { className: "scroll" }), "table");
  const heads = add(add(table, "thead"), "tr"), body = add(table, "tbody"), more = add(section, "button", { className: "more" });
  let shown = FIRST_ROWS;

  function draw() {
    const wanted = filter.value.toLowerCase();
    const rows = allRows.filter(row => !wanted || row.some((value, at) => kinds[at] === "text" && value.toLowerCase().includes(wanted)));
    body.replaceChildren();
    for (const values of rows.slice(0, shown)) {
      const row = add(body, "tr");
      values.forEach((value, at) => drawCell(row, kinds[at], value));
    }
    more.hidden = rows.length <= shown;
    more.textContent = `Show more: ${shown} of ${rows.length} rows`;
  }

  Object.keys(columns).forEach((name, at) => {
    const head = add(heads, "th", { className: kinds[at] === "text" || kinds[at] === "steps" ? "" : "number" });
    let sign = kinds[at] === "text" ? -1 : 1;
    add(head, "button", { textContent: name });
    head.onclick = () => { sign = -sign; allRows.sort((a, b) => sign * compare(a[at], b[at])); draw(); };
  });
  filter.oninput = draw;
  more.onclick = () => { shown += MORE_ROWS; draw(); };
  draw();
}

for (const [name, [, , columns, rows]] of Object.entries(tables)) drawTable(document.getElementById(name), columns, rows);

for (const head of document.querySelectorAll(".tuning th")) {
  head.onclick = () => {
    const body = head.closest("table").tBodies[0];
    const sign = head.dataset.sign = head.dataset.sign === "-1" ? 1 : -1;
    const key = row => { const cell = row.cells[head.cellIndex]; return "key" in cell.dataset ? +cell.dataset.key : cell.textContent; };
    body.append(...[...body.rows].sort((a, b) => sign * compare(key(a), key(b))));
  };
}
