// Keeps TensorBoard's own dashboards from hiding optimizers. It runs before TensorBoard's script.

// Scalars and Time Series would cut the top 5% of values off a chart, which is the costliest optimizer.
// This is set once, so that the user's own choice lasts.
if (!localStorage.getItem("profsuite.showsOutliers")) {
  const settings = JSON.parse(localStorage.getItem("_tb_global_settings") ?? "{}");
  localStorage.setItem("_tb_global_settings", JSON.stringify({ ...settings, ignoreOutliers: false }));
  localStorage.setItem("_ignoreYOutliers", "false");
  localStorage.setItem("profsuite.showsOutliers", "true");
}

// HParams would cut each trial's name after a dozen letters. Show it whole, with the folder of its run.
customElements.whenDefined("tf-hparams-table-view").then(({ template }) => {
  const column = template.content.querySelector("vaadin-grid-column");
  column.setAttribute("width", "26em");
  column.lastElementChild.innerHTML =
    '<div style="white-space:normal;overflow-wrap:anywhere">[[item.name]]<br><small>[[item.sessions.0.name]]</small></div>';
});

// It ticks only the first five settings by name.
customElements.whenDefined("tf-hparams-query-pane").then(({ prototype }) => {
  const { _computeHParams: listSettings } = prototype;
  prototype._computeHParams = function () {
    listSettings.call(this);
    const position = this._hparams.findIndex(({ info }) => info.name === "optimizer");
    if (position >= 0) this.set(["_hparams", position, "displayed"], true);
  };
});

// Parallel Coordinates would silently omit each trial that lacks a value on some axis. Omit the axis, and say so.
customElements.whenDefined("tf-hparams-parallel-coords-view").then(({ prototype }) => {
  const { ready } = prototype;
  prototype.ready = function () {
    ready.call(this);
    this.axesNote = Object.assign(document.createElement("div"), {
      id: "omitted-axes",
      slot: "content",
      style: "padding:10px;flex:none",
    });
    this.$.controls.before(this.axesNote);
    // It would scale a few axes up to the page's width, and cut the first one's labels.
    this.$.plot.$.svg.style.cssText += "max-height:420px;padding-left:140px;box-sizing:border-box;overflow:visible";
    this._createMethodObserver("omitIncompleteAxes(configuration, sessionGroups.*)");
    this.omitIncompleteAxes();
  };

  prototype.omitIncompleteAxes = function () {
    const { configuration, sessionGroups: trials } = this;
    if (!configuration || !trials) return;
    const chosen = configuration.chosen ?? configuration;
    const hparams = chosen.schema.hparamColumns.map(({ hparamInfo }) => hparamInfo);
    const metrics = chosen.schema.metricColumns.map(({ metricInfo }) => metricInfo);
    const has = (trial, { name }) =>
      typeof name === "string"
        ? name in trial.hparams
        : trial.metricValues.some((value) => value.name.tag === name.tag && value.name.group === name.group);
    const ticked = [...hparams, ...metrics].filter((_, index) => chosen.columnsVisibility[index]);
    const omitted = ticked.filter((column) => !trials.every((trial) => has(trial, column)));
    const isDrawn = (column) => ticked.includes(column) && !omitted.includes(column);
    const names = omitted.map(({ name }) => name.tag ?? name).join(", ");
    this.axesNote.textContent =
      names && `Some trials have no ${names}, so these have no axis. Filter those trials out to see them.`;
    const columnsVisibility = [...hparams, ...metrics].map(isDrawn);
    if (String(columnsVisibility) === String(configuration.columnsVisibility)) return;
    const visibleSchema = { hparamInfos: hparams.filter(isDrawn), metricInfos: metrics.filter(isDrawn) };
    this.configuration = { ...chosen, columnsVisibility, visibleSchema, chosen };
  };
});
