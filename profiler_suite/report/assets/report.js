"use strict";

function setUpTable(box) {
  const table = box.querySelector("table");
  const body = table.tBodies[0];
  const filter = box.querySelector("input");
  const toggle = box.querySelector("button");
  const unfoldLabel = toggle?.textContent;
  let unfolded = false;

  function update() {
    const wanted = filter?.value.trim().toLowerCase() ?? "";
    const limit = unfolded || wanted ? Infinity : Number(table.dataset.shown);
    [...body.rows].forEach((row, index) => {
      row.classList.toggle("folded", index >= limit || !row.textContent.toLowerCase().includes(wanted));
    });
    table.querySelector(".rest")?.classList.toggle("folded", limit === Infinity);
    if (toggle) toggle.textContent = unfolded ? "Show fewer" : unfoldLabel;
  }

  function sortBy(header) {
    const numeric = header.classList.contains("n");
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const cell = (row) => row.cells[header.cellIndex];
    const order = numeric
      ? (a, b) => (cell(a).dataset.value ?? -1) - (cell(b).dataset.value ?? -1)
      : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent);
    body.append(...[...body.rows].sort((a, b) => (descending ? order(b, a) : order(a, b))));
    unfolded = true; // the row for "the others" holds only in the original order
    update();
  }

  const original = [...body.rows];
  filter?.addEventListener("input", update);
  toggle?.addEventListener("click", () => {
    unfolded = !unfolded;
    if (!unfolded) {
      body.append(...original);
      table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    }
    update();
  });
  for (const header of table.tHead.rows[0].cells) {
    header.addEventListener("click", () => sortBy(header));
    header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header));
  }
}

function duration(us, step = us / 100) {
  const [unit, scale] = us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["µs", 1];
  const digits = step > 0 ? Math.min(6, Math.max(0, -Math.floor(Math.log10(step / scale)))) : 0;
  return `${(us / scale).toFixed(digits)} ${unit}`;
}

function setUpTimeline(box) {
  const ROW = 19;
  const AXIS = 20;
  const { rows, labels, spans } = JSON.parse(box.querySelector("script").textContent);
  const canvas = box.querySelector("canvas");
  const tip = document.getElementById("tip");
  const total = Math.max(0.001, spans.reduce((last, span) => Math.max(last, span[1] + span[2]), 0));
  const hasLanes = new Set(rows).size > 1;
  const startsLane = (row) => hasLanes && rows[row] !== rows[row - 1];
  let height = AXIS;
  const tops = rows.map((_, row) => (height += ROW * (startsLane(row) ? 2 : 1)) - ROW);
  canvas.style.height = `${height + 4}px`;
  let start = 0;
  let length = total;
  let dragFrom = null;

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
      pen.fillText(duration(us, tick), x(us) + 4, 13);
    }
    rows.forEach((name, row) => startsLane(row) && pen.fillText(name, 4, tops[row] - 5));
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
        pen.fillText(labels[label][0].slice(0, (right - left - 6) / 6.2), left + 3, tops[row] + 13, right - left - 6);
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
    const span = spans.findLast((one) => one[0] === row && one[1] - slack <= us && us <= one[1] + one[2] + slack);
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
  canvas.addEventListener("pointerdown", (event) => {
    dragFrom = [event.clientX, start];
    canvas.setPointerCapture(event.pointerId);
    hover(event);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (dragFrom) show(dragFrom[1] - ((event.clientX - dragFrom[0]) / canvas.clientWidth) * length, length);
    else hover(event);
  });
  canvas.addEventListener("lostpointercapture", () => (dragFrom = null));
  canvas.addEventListener("mouseleave", () => (tip.hidden = true));
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

document.querySelectorAll(".table").forEach(setUpTable);
document.querySelectorAll(".timeline").forEach(setUpTimeline);
