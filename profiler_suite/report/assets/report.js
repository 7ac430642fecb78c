"use strict";

// People type "256x256" for 256×256.
const searchable = (text) => text.toLowerCase().replace(/(?<=\d) *[×x*] *(?=\d)/g, "x");

function rowFrom(cells, headers) {
  const row = document.createElement("tr");
  cells.forEach(([text, value, isCode], column) => {
    const cell = row.insertCell();
    cell.className = headers[column].className;
    if (value !== null) cell.dataset.value = value;
    const holder = isCode ? cell.appendChild(document.createElement("code")) : cell;
    holder.textContent = text.length > 100 ? `${text.slice(0, 99)}…` : text;
    if (text.length > 100) holder.title = text;
  });
  return row;
}

function setUpTable(box) {
  const table = box.querySelector("table");
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  const filter = box.querySelector("input");
  const toggle = box.querySelector("button");
  const unfoldLabel = toggle?.textContent;
  const original = [...body.rows];
  let unfolded = false;

  function label(rows) {
    for (const row of rows) for (const cell of row.cells) cell.dataset.label = headers[cell.cellIndex].textContent;
  }

  function addLaterRows() {
    const data = box.querySelector("script");
    if (!data) return;
    const rows = JSON.parse(data.textContent).map((cells) => rowFrom(cells, headers));
    data.remove();
    label(rows);
    original.push(...rows);
    body.append(...rows);
  }

  function fit() {
    table.classList.remove("cards");
    table.classList.toggle("cards", table.offsetWidth > box.clientWidth + 1);
  }

  function update() {
    addLaterRows();
    const wanted = searchable(filter?.value.trim() ?? "");
    const limit = unfolded || wanted ? Infinity : Number(table.dataset.shown);
    [...body.rows].forEach((row, index) => {
      const parts = [...row.cells].flatMap((cell) => [cell.textContent, cell.querySelector("[title]")?.title]);
      row.classList.toggle("folded", index >= limit || !searchable(parts.join("\n")).includes(wanted));
    });
    table.querySelector(".rest")?.classList.toggle("folded", limit === Infinity);
    if (toggle) toggle.textContent = unfolded ? "Show fewer" : unfoldLabel;
    fit();
  }

  function sortBy(header) {
    const numeric = header.classList.contains("n");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const cell = (row) => row.cells[header.cellIndex];
    const sign = descending ? -1 : 1;
    const isUnknown = (row) => !("value" in cell(row).dataset);
    const order = numeric
      ? (a, b) => isUnknown(a) - isUnknown(b) || sign * (cell(a).dataset.value - cell(b).dataset.value) || 0
      : (a, b) => sign * cell(a).textContent.localeCompare(cell(b).textContent, undefined, { numeric: true });
    addLaterRows();
    body.append(...[...body.rows].sort(order));
    unfolded = true; // the row for "the others" holds only in the original order
    update();
  }

  label([...body.rows, ...table.tFoot.rows]);
  fit();
  addEventListener("resize", fit);
  filter?.addEventListener("input", update);
  toggle?.addEventListener("click", () => {
    unfolded = !unfolded;
    if (!unfolded) {
      body.append(...original);
      table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    }
    update();
  });
  for (const header of headers) {
    header.addEventListener("click", () => sortBy(header));
    header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
  }
}

function duration(us, step = us / 100) {
  const [unit, scale] = us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["µs", 1];
  const digits = step > 0 ? Math.min(6, Math.max(0, -Math.floor(Math.log10(step / scale)))) : 0;
  return `${(us / scale).toFixed(digits)} ${unit}`;
}

// The name if it fits, else without its namespace, else as many of its words as fit.
function fitted(pen, name, width) {
  const fits = (text) => pen.measureText(text).width <= width;
  if (fits(name)) return name;
  const short = name.replace(/^(void )?(\w+::)+/, "");
  if (fits(short)) return short;
  const ends = [...short.matchAll(/(?<=[\p{L}\d])[^\p{L}\d]/gu)].map((match) => match.index);
  return ends.map((end) => `${short.slice(0, end)}…`).findLast(fits) ?? "";
}

const tip = document.getElementById("tip");
const TOUCH_TIP_MS = 2500;
let tipTimer;

function hideTip() {
  clearTimeout(tipTimer);
  tip.hidden = true;
}

function setUpTimeline(box) {
  const ROW = 19;
  const AXIS = 20;
  const { rows, labels, spans } = JSON.parse(box.querySelector("script").textContent);
  const canvas = box.querySelector("canvas");
  const total = Math.max(0.001, spans.reduce((last, span) => Math.max(last, span[1] + span[2]), 0));
  const hasLanes = new Set(rows).size > 1;
  const startsLane = (row) => hasLanes && rows[row] !== rows[row - 1];
  let height = AXIS;
  const tops = rows.map((_, row) => (height += ROW * (startsLane(row) ? 2 : 1)) - ROW);
  canvas.style.height = `${height + 4}px`;
  let start = 0;
  let length = total;
  const fingers = new Map(); // each pressed pointer's place across the canvas, from 0 to 1

  function draw() {
    const width = canvas.clientWidth;
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    canvas.width = width * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    canvas.dataset.visibleUs = length;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    const x = (us) => ((us - start) / length) * width;
    const rough = (length * 110) / width;
    const tick = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
    for (let us = Math.ceil(start / tick) * tick; us < start + length; us += tick) {
      pen.fillStyle = colour("line");
      pen.fillRect(x(us), 0, 1, height);
      pen.fillStyle = colour("soft");
      const time = duration(us, tick);
      if (x(us) + 4 + pen.measureText(time).width <= width) pen.fillText(time, x(us) + 4, 13);
    }
    rows.forEach((name, row) => startsLane(row) && pen.fillText(fitted(pen, name, width - 8), 4, tops[row] - 5));
    const fills = labels.map((label) => colour(label[2]));
    for (const [row, from, us, label, calls] of spans) {
      const left = Math.max(0, x(from));
      const right = Math.min(width, x(from + us));
      if (right < left) continue;
      pen.globalAlpha = labels[label][0] === "short calls" ? 0.4 : 1;
      pen.fillStyle = fills[label];
      pen.fillRect(left, tops[row], Math.max(0.6, right - left - 0.6), ROW - 1);
      pen.globalAlpha = 1;
      if (right - left > 30 && calls === 1) {
        pen.fillStyle = "#111";
        pen.fillText(fitted(pen, labels[label][0], right - left - 6), left + 3, tops[row] + 13);
      }
    }
  }

  function show(newStart, newLength) {
    length = newLength;
    start = Math.max(0, Math.min(total - length, newStart));
    draw();
  }

  function zoom(factor, at = 0.5) {
    const newLength = Math.min(total, Math.max(0.5, length * factor));
    show(start + (length - newLength) * at, newLength);
  }

  function hover(event) {
    const us = start + (event.offsetX / canvas.clientWidth) * length;
    const slack = length / canvas.clientWidth;
    const row = tops.findIndex((top) => event.offsetY >= top && event.offsetY < top + ROW);
    const span = spans.findLast(([at, ts, dur]) => at === row && ts - slack <= us && us <= ts + dur + slack);
    tip.hidden = !span;
    if (!span) return;
    const [name, shapes, phase] = labels[span[3]];
    const title = span[4] > 1 ? `${span[4]} ${name}` : name;
    tip.textContent = `${title}\n${duration(span[2])}, phase: ${phase}${shapes ? `\ninputs: ${shapes}` : ""}`;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  }

  for (const button of box.querySelectorAll("button")) {
    button.addEventListener("click", () => zoom(Number(button.dataset.zoom)));
  }
  canvas.addEventListener("dblclick", (event) => zoom(0.3, event.offsetX / canvas.clientWidth));
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
    event.preventDefault();
    zoom(Math.exp(Math.max(-0.5, Math.min(0.5, event.deltaY / 100))), event.offsetX / canvas.clientWidth);
  }, { passive: false });
  const across = (event) => (event.clientX - canvas.getBoundingClientRect().left) / canvas.clientWidth;
  canvas.addEventListener("pointerdown", (event) => {
    fingers.set(event.pointerId, across(event));
    if (fingers.size === 1) hover(event);
    else hideTip();
    // A finger never leaves the canvas as a mouse does.
    if (event.pointerType !== "mouse") tipTimer = setTimeout(hideTip, TOUCH_TIP_MS);
    if (event.isTrusted) canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!fingers.has(event.pointerId)) return event.pointerType === "mouse" && hover(event);
    const [from, to] = [fingers.get(event.pointerId), across(event)];
    const other = [...fingers].find(([id]) => id !== event.pointerId)?.[1];
    fingers.set(event.pointerId, to);
    if (to !== from) hideTip();
    if (other === undefined) show(start + (from - to) * length, length);
    else zoom(Math.max(0.02, Math.abs(from - other)) / Math.max(0.02, Math.abs(to - other)), other);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    canvas.addEventListener(type, (event) => fingers.delete(event.pointerId));
  }
  canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

addEventListener("pointerdown", hideTip, { capture: true });
addEventListener("scroll", hideTip);
document.querySelectorAll(".table").forEach(setUpTable);
document.querySelectorAll(".timeline").forEach(setUpTimeline);
