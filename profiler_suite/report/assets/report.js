"use strict";

// People type "256x256" for 256×256.
const searchable = (text) => text.toLowerCase().replace(/(?<=\d) *[×x*] *(?=\d)/g, "x");

const PHONE = matchMedia("(max-width: 660px)");
const DESKTOP = matchMedia("(min-width: 900px)");
const NAME_LIMIT = 100;
const FINDINGS_SHOWN = 4;

// What the reader has filtered, sorted and folded. It outlasts Back and a reload, where the browser allows storage.
const STORAGE_KEY = `profsuite ${location.pathname}${location.search} ${document.body.dataset.origin}`;
const isNewVisit = self === top && performance.getEntriesByType("navigation")[0]?.type === "navigate";
let remembered = {};
try {
  remembered = (!isNewVisit && JSON.parse(sessionStorage.getItem(STORAGE_KEY))) || {};
  addEventListener("pagehide", () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(remembered)));
} catch {}

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function rowFrom(cells, headers) {
  const row = element("tr");
  cells.forEach(([text, value, isCode, link, isNested], column) => {
    const cell = row.appendChild(element("td", { className: headers[column].className }));
    if (value !== null) cell.dataset.value = value;
    if (isNested) row.classList.add("nested");
    const content = isCode ? element("code", { textContent: text, className: text.length > 32 ? "long" : "" }) : text;
    if (isCode && !link && text.length > NAME_LIMIT) {
      Object.assign(content, { textContent: `${text.slice(0, NAME_LIMIT - 1)}…`, title: text, role: "button", tabIndex: 0 });
    }
    (link ? cell.appendChild(element("a", { href: `#${link}` })) : cell).append(content);
  });
  return row;
}

// Each row that is not nested, followed by those that belong to it.
function groupsOf(rows) {
  const groups = [];
  for (const row of rows) {
    if (groups.length && row.classList.contains("nested")) groups.at(-1).push(row);
    else groups.push([row]);
  }
  return groups;
}

function setUpTable(box, index) {
  const table = box.querySelector("table");
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  const filter = box.querySelector("input");
  const toggle = box.querySelector("button");
  const status = box.querySelector("[role=status]");
  const unfoldLabel = toggle?.textContent;
  const original = [...body.rows];
  const state = (remembered[`table ${index}`] ??= { filter: "", isUnfolded: false, column: null, isDescending: false });
  let fittedWidth;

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
  }

  function fit() {
    fittedWidth = box.clientWidth;
    table.classList.remove("cards");
    table.classList.toggle("cards", !DESKTOP.matches && table.offsetWidth > fittedWidth + 1);
  }

  function compare(a, b) {
    if (state.column === null) return 0;
    const [first, second] = [a.cells[state.column], b.cells[state.column]];
    const sign = state.isDescending ? -1 : 1;
    if (!first.classList.contains("n")) {
      return sign * first.textContent.localeCompare(second.textContent, undefined, { numeric: true });
    }
    const isUnknown = (cell) => !("value" in cell.dataset);
    return isUnknown(first) - isUnknown(second) || sign * (first.dataset.value - second.dataset.value) || 0;
  }

  function update() {
    addLaterRows();
    const wanted = searchable(state.filter.trim());
    const texts = (row) => [...row.cells].flatMap((cell) => [cell.textContent, cell.querySelector("[title]")?.title]);
    const matches = (row) => !wanted || searchable(texts(row).join("\n")).includes(wanted);
    const limit = state.isUnfolded || wanted ? Infinity : Number(table.dataset.shown);
    let shown = 0;
    for (const [parent, ...nested] of groupsOf(original).sort((a, b) => compare(a[0], b[0]))) {
      for (const row of [parent, ...nested.sort(compare)]) {
        const isShown = shown < limit && [parent, ...(row === parent ? nested : [row])].some(matches);
        row.classList.toggle("folded", !isShown);
        body.append(row);
        shown += isShown;
      }
    }
    headers.forEach((header, column) => {
      header.ariaSort = column === state.column ? (state.isDescending ? "descending" : "ascending") : null;
    });
    table.querySelector(".rest")?.classList.toggle("folded", limit === Infinity);
    table.tFoot.classList.toggle("folded", Boolean(wanted)); // its totals are of all rows
    status.hidden = shown > 0;
    status.textContent = shown ? "" : `No row matches “${state.filter.trim()}”.`;
    if (toggle) toggle.textContent = state.isUnfolded ? "Show fewer" : unfoldLabel;
    if (PHONE.matches) fit();
  }

  function change(changes) {
    Object.assign(state, changes);
    update();
  }

  label([...body.rows, ...table.tFoot.rows]);
  fit();
  if (state.filter || state.isUnfolded) update();
  if (filter) filter.value = state.filter;
  new ResizeObserver(() => box.clientWidth !== fittedWidth && requestAnimationFrame(fit)).observe(box);
  filter?.addEventListener("input", () => change({ filter: filter.value }));
  toggle?.addEventListener("click", () => change({ isUnfolded: !state.isUnfolded, column: null }));
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const isDescending = column === state.column ? !state.isDescending : header.classList.contains("n");
    change({ column, isDescending, isUnfolded: true }); // the row for "the others" holds only in the original order
  }));
}

async function copy(source, button) {
  getSelection().selectAllChildren(source);
  // A page that is served over plain HTTP, as TensorBoard's often is, has no navigator.clipboard.
  const isCopied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false)
    || document.execCommand("copy");
  if (isCopied) getSelection().removeAllRanges();
  button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2500);
}

function toggleWholeName(name) {
  if (name.ariaExpanded === "true") {
    name.textContent = name.dataset.shortened;
    name.nextSibling.remove();
  } else {
    name.dataset.shortened = name.textContent;
    name.textContent = name.title;
    const button = element("button", { type: "button", textContent: "Copy", onclick: () => copy(name, button) });
    name.after(button);
  }
  name.ariaExpanded = name.ariaExpanded !== "true";
}

// Unfold what hides the section or line that the address names.
function reveal(scrolls = true) {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  let fold = target.querySelector(":scope > details") ?? target.closest("details");
  for (; fold; fold = fold.parentElement.closest("details")) fold.open = true;
  if (scrolls) target.scrollIntoView({ block: target.matches("section") ? "start" : "center" });
}

function setUpFold(fold, index) {
  const isDetail = fold.matches(".listing, .detail") && !fold.querySelector(".config");
  fold.open = remembered[`fold ${index}`] ?? (fold.open && !(PHONE.matches && isDetail));
  fold.addEventListener("toggle", () => (remembered[`fold ${index}`] = fold.open));
}

function foldFindings(block, shown) {
  const others = [...block.querySelectorAll("article")].slice(shown);
  if (!others.length) return;
  block.querySelector("details")?.remove();
  const fold = block.appendChild(element("details"));
  fold.append(element("summary", { textContent: `${others.length} more` }), element("div", { className: "findings" }));
  fold.lastChild.append(...others);
}

// Where the first remedy would miss a small first screen, its finding moves up to the answer.
function raiseRemedy() {
  const remedy = document.querySelector("section:nth-of-type(-n + 3) .remedy");
  const isBelow = () => remedy.getBoundingClientRect().bottom + scrollY > innerHeight;
  if (DESKTOP.matches || !remedy || !isBelow()) return;
  const [block, section] = [remedy.closest(".findings").parentElement, remedy.closest("section")];
  foldFindings(block, 1);
  section.querySelector(".detail")?.classList.remove("detail");
  section.querySelector("summary:has(h2)")?.after(block);
  document.querySelector("header").after(section);
  if (isBelow()) block.after(...document.querySelectorAll("header ul"));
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
  addEventListener("themechange", draw); // from the TensorBoard tab
}

addEventListener("pointerdown", hideTip, { capture: true });
addEventListener("scroll", hideTip);
addEventListener("keydown", (event) => {
  if (!["Enter", " "].includes(event.key) || !event.target.matches("th, code[role=button]")) return;
  event.preventDefault();
  event.target.click();
});
addEventListener("click", ({ target }) => {
  const isSelecting = target.contains(getSelection().anchorNode) && !getSelection().isCollapsed;
  if (target.closest("a")) setTimeout(reveal); // no event tells of a link to where the address already points
  else if (target.matches(".config button")) copy(target.closest(".config").querySelector("pre > :last-child"), target);
  else if (isSelecting || target.matches("button")) return;
  else if (target.matches("code[role=button]")) toggleWholeName(target);
  else target.closest("tr")?.querySelector("td:first-child a")?.click();
});
addEventListener("hashchange", () => reveal());
const isReturning = Object.keys(remembered).length > 0; // then the browser restores the reader's place
document.querySelectorAll(".table").forEach(setUpTable);
document.querySelectorAll(".findings").forEach((cards) => foldFindings(cards.parentElement, FINDINGS_SHOWN));
raiseRemedy();
document.querySelectorAll("details").forEach(setUpFold);
document.querySelectorAll(".timeline").forEach(setUpTimeline);
reveal(false);
addEventListener("load", () => reveal(!(isReturning && self === top)));
