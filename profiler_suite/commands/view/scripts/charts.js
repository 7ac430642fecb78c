// The PyTorch Profiler tab's charts: Google Charts where it can be reached, and otherwise plain ones of our own.
// Google's terms forbid serving a copy. The tab calls `profsuite` wherever it called `google`.
(() => {
  const LOADER = "https://www.gstatic.com/charts/loader.js";
  const REACH_MS = 3000;
  const LOAD_MS = 8000;
  const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#f0e442", "#999999"];
  const MAX_ROWS = 12;
  const WHY = "Google Charts cannot be reached";

  async function loadGoogleCharts(...options) {
    // Unlike a script, a fetch can be given up, so a network that hangs does not keep the page loading.
    await fetch(LOADER, { mode: "no-cors", signal: AbortSignal.timeout(REACH_MS) });
    await new Promise((resolve, reject) => {
      const onload = () =>
        Promise.resolve()
          .then(() => google.charts.load(...options))
          .then(resolve, reject);
      document.head.append(Object.assign(document.createElement("script"), { src: LOADER, onload, onerror: reject }));
      setTimeout(reject, LOAD_MS);
    });
    profsuite.visualization = google.visualization;
  }

  function make(tag, style, ...children) {
    const element = Object.assign(document.createElement(tag), { style });
    element.append(...children);
    return element;
  }
  const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
  const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const note = (text) => make("div", "color:#666;font-size:11px;margin-top:6px", text);

  class DataTable {
    columns = [];
    rows = [];
    addColumn(column) {
      this.columns.push(column);
    }
    addRow(row) {
      this.rows.push(row);
    }
    addRows(rows) {
      this.rows = this.rows.concat(rows);
    }
    setProperty() {}
  }

  function arrayToDataTable([head, ...rows]) {
    const columns = head.map((column) => (typeof column === "string" ? { label: column } : column));
    return Object.assign(new DataTable(), { columns, rows });
  }

  // The first column has the labels, and one with a role has tooltips.
  function seriesOf(data, { colors = COLOURS }) {
    const columns = data.columns
      .map((column, index) => ({ ...column, index }))
      .filter(({ role, index }) => index && !role);
    return columns.map((column, position) => ({ ...column, colour: colors[position % colors.length] }));
  }

  const legend = (series) =>
    make(
      "div",
      "margin-top:6px",
      ...series.flatMap(({ label, colour }) => [make("span", `color:${colour}`, " ■\u00a0"), label]),
    );

  // Each row has a label, a text, and the value and colour of each part of its bar.
  function bars(rows) {
    const longest = largest(rows.map(({ parts }) => sum(parts.map(([value]) => value)))) || 1;
    const cells = rows.flatMap(({ label, text, parts }) => [
      Object.assign(make("div", "overflow:hidden;text-overflow:ellipsis", label), { title: label }),
      make(
        "div",
        "display:flex",
        ...parts.map(([value, colour]) => make("div", `width:${(100 * value) / longest}%;background:${colour}`)),
      ),
      make("div", "text-align:right", text),
    ]);
    return make(
      "div",
      "display:grid;grid-template-columns:fit-content(45%) 1fr auto;gap:3px 8px;white-space:nowrap",
      ...cells,
    );
  }

  function ranking(data, { colors, tooltip }) {
    const total = sum(data.rows.map((row) => row[1]));
    const rows = data.rows.map(([label, value], index) => ({ label, value, colour: colors?.[index] ?? COLOURS[0] }));
    rows.sort((first, second) => second.value - first.value);
    const rest = rows.splice(MAX_ROWS);
    if (rest.length)
      rows.push({ label: `${rest.length} more`, value: sum(rest.map(({ value }) => value)), colour: "#999" });
    // Most pies hold only the top rows, and a share of those would read as a share of the step.
    const text = (value) => (tooltip?.text === "percentage" ? `${number((100 * value) / total)}%` : number(value));
    const row = ({ label, value, colour }) => ({ label, text: text(value), parts: [[value, colour]] });
    return [bars(rows.filter(({ value }) => value > 0).map(row))];
  }

  function stacks(data, options) {
    const series = seriesOf(data, options);
    const rows = data.rows.map((row) => {
      const parts = series.map(({ index, colour }) => [row[index] ?? 0, colour]);
      return { label: String(row[0]), text: number(sum(parts.map(([value]) => value))), parts };
    });
    return [make("div", "", options.vAxis?.title ?? ""), bars(rows), legend(series)];
  }

  function lines(data, options) {
    const series = seriesOf(data, options);
    const width = largest(data.rows.map((row) => row[0])) || 1;
    const height = largest(series.map(({ index }) => largest(data.rows.map((row) => row[index] ?? 0))));
    const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    svg.setAttribute("viewBox", "0 0 1000 1000");
    svg.setAttribute("preserveAspectRatio", "none");
    svg.style =
      "width:100%;height:280px;overflow:visible;border:solid #999;border-width:0 0 1px 1px;box-sizing:border-box";
    for (const { index, colour } of series) {
      const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline"));
      line.setAttribute(
        "points",
        data.rows.map((row) => [(1000 * row[0]) / width, 1000 - (1000 * row[index]) / (height || 1)]),
      );
      line.style = `fill:none;stroke:${colour};vector-effect:non-scaling-stroke`;
    }
    const across = make("div", "text-align:right", `${options.hAxis?.title ?? ""}, from 0 to ${number(width)}`);
    return [make("div", "", `${options.vAxis?.title ?? ""}, from 0 to ${number(height)}`), svg, across, legend(series)];
  }

  function table(data) {
    const row = (tag, cells) =>
      make(
        "tr",
        "",
        ...cells.map((cell) => make(tag, "padding:2px 8px;text-align:left;border-bottom:1px solid #ddd", cell ?? "")),
      );
    const head = row(
      "th",
      data.columns.map(({ label }) => label),
    );
    return [make("table", "width:100%;border-collapse:collapse", head, ...data.rows.map((cells) => row("td", cells)))];
  }

  const chart = (drawing, remark) =>
    class {
      constructor(place) {
        this.place = place;
      }
      draw(data, options) {
        const style = `font:12px sans-serif;padding:0 12px;contain:inline-size;overflow:auto;max-height:${options.height}px`;
        const title = make("div", "font-weight:bold;margin-bottom:6px", options.title ?? "");
        this.place.replaceChildren(make("div", style, title, ...drawing(data, options), remark ? note(remark) : ""));
      }
      clearChart() {
        this.place.replaceChildren();
      }
      setSelection() {}
    };

  const simplified = `A simple chart, since ${WHY}.`;
  const missing = () => [make("p", "font-size:14px", `This chart cannot be drawn, since ${WHY}.`)];
  const standIn = {
    DataTable,
    arrayToDataTable,
    events: { addListener() {} },
    Table: chart(table),
    PieChart: chart(ranking, simplified),
    LineChart: chart(lines, `A simple chart with no zoom, since ${WHY}.`),
    ColumnChart: chart(stacks, simplified),
    // The Diff view draws running totals with it, which must not be stacked.
    SteppedAreaChart: chart((data, options) =>
      options.isStacked ? [...stacks(data, options), note(simplified)] : missing(),
    ),
    ComboChart: chart(missing),
    Timeline: chart(missing),
  };

  window.profsuite = {
    visualization: standIn,
    charts: { load: (...options) => loadGoogleCharts(...options).catch(() => {}) },
  };
})();
