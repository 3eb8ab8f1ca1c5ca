// The front end of LiveFigure. `_FigureState` in components.py explains the separate state model.

const TYPED_ARRAYS = { float32: Float32Array, float64: Float64Array, int32: Int32Array };

/** Load plotly.js from the bundle model, once per page. */
function loadPlotly(bundle) {
  globalThis[Symbol.for("faultlib.plotly")] ??= (async () => {
    const url = URL.createObjectURL(new Blob([bundle.get("source")], { type: "text/javascript" }));
    await import(url);
    URL.revokeObjectURL(url);
    return window.Plotly;
  })();
  return globalThis[Symbol.for("faultlib.plotly")];
}

/** Return a deep copy that plotly may mutate, with typed arrays and with `colorMap` applied. */
function deserializeValue(value, colorMap) {
  if (typeof value === "string") return colorMap.get(value) ?? value;
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => deserializeValue(item, colorMap));
  if (value.buffer instanceof DataView) {
    const { buffer, byteOffset, byteLength } = value.buffer;
    const flat = new TYPED_ARRAYS[value.dtype](buffer.slice(byteOffset, byteOffset + byteLength));
    if (value.shape.length === 1) return flat;
    const [rowCount, columnCount] = value.shape;
    return Array.from({ length: rowCount }, (_, row) =>
      flat.subarray(row * columnCount, (row + 1) * columnCount),
    );
  }
  return Object.fromEntries(
    Object.entries(value).map(([key, item]) => [key, deserializeValue(item, colorMap)]),
  );
}

/** A theme is dark if its text color is light. */
function isDarkTheme(element) {
  const [red, green, blue] = getComputedStyle(element).color.match(/[\d.]+/g).map(Number);
  return (red + green + blue) / 3 > 127;
}

async function render({ model, el }) {
  const state = await model.widget_manager.get_model(model.get("_state_id"));
  const bundle = await model.widget_manager.get_model(model.get("_bundle_id"));
  const plot = el.appendChild(document.createElement("div"));
  el.style.cssText += "width: 100%; overflow: hidden; flex-shrink: 0";
  el.style.minHeight = `${state.get("figure").layout.height ?? 0}px`;
  const Plotly = await loadPlotly(bundle);

  let figureCount = 0; // figures received from the kernel
  let drawCount = 0;
  let drawnView = {};
  let isStale = true;
  let hasListeners = false;
  let reportedZoom = null;
  let drawQueue = Promise.resolve();

  /** Draws run sequentially. Of several pending figures, only the last is drawn. */
  function scheduleDraw() {
    drawQueue = drawQueue.then(drawFigure).catch(console.error);
  }

  function invalidateFigure() {
    isStale = true;
    scheduleDraw();
  }

  async function drawFigure() {
    const view = { width: el.clientWidth, isDark: el.isConnected && isDarkTheme(el) };
    const isCurrent = !isStale && view.width === drawnView.width && view.isDark === drawnView.isDark;
    if (isCurrent || view.width === 0) return;
    drawnView = view;
    isStale = false;
    const colorMap = new Map(view.isDark ? Object.entries(model.get("_dark_theme_colors")) : []);
    const { data, layout } = deserializeValue(state.get("figure"), colorMap);
    layout.width = view.width;
    layout.uirevision ??= `figure ${figureCount}`;
    // Keep the active toolbar tool, but clear a selection's outline and dimming.
    layout.modebar = { ...layout.modebar, uirevision: "constant" };
    layout.selectionrevision = layout.editrevision = ++drawCount;
    await Plotly.react(plot, data, layout, model.get("_config"));
    el.style.minHeight = "";
    if (!hasListeners) addListeners();
    reportZoom();
  }

  function addListeners() {
    hasListeners = true;
    // A double click resets the zoom, and must not also be reported as a click.
    let clickTimer;
    plot.on("plotly_doubleclick", () => clearTimeout(clickTimer));
    plot.on("plotly_click", ({ points: [hit], event }) => {
      if (!hit || event.detail > 1) return;
      const { curveNumber: trace, pointNumber: point, x, y, data } = hit;
      const click = { trace, point, x, y, name: data.name, meta: data.meta };
      const delay = Object.keys(getZoom()).length ? model.get("_config").doubleClickDelay : 0;
      clickTimer = setTimeout(() => state.send({ click }), delay);
    });
    plot.on("plotly_selected", (event) => {
      if (!event?.lassoPoints && !event?.range) return;
      const selection = {};
      for (const hit of event.points) (selection[hit.curveNumber] ??= []).push(hit.pointNumber);
      state.send({ selection });
      setTimeout(invalidateFigure); // after plotly has finished handling the gesture
    });
    plot.on("plotly_relayout", reportZoom);
  }

  /** Return the range and the uirevision of each zoomed axis, by axis name. */
  function getZoom() {
    const zoom = {};
    for (const [name, axis] of Object.entries(plot.layout)) {
      if (!/^[xy]axis\d*$/.test(name) || axis.autorange !== false || axis.fixedrange) continue;
      zoom[name] = { range: axis.range, revision: axis.uirevision ?? plot.layout.uirevision };
    }
    return zoom;
  }

  function reportZoom() {
    const zoom = getZoom();
    if (JSON.stringify(zoom) !== reportedZoom) state.send({ zoom });
    reportedZoom = JSON.stringify(zoom);
  }

  function handleFigureChange() {
    figureCount += 1;
    invalidateFigure();
  }

  state.on("change:figure", handleFigureChange);
  const sizeObserver = new ResizeObserver(scheduleDraw);
  sizeObserver.observe(el);
  const themeObserver = new MutationObserver(scheduleDraw);
  themeObserver.observe(document.body, { attributes: true });
  scheduleDraw();
  return () => {
    state.off("change:figure", handleFigureChange);
    sizeObserver.disconnect();
    themeObserver.disconnect();
    Plotly.purge(plot);
  };
}

export default { render };
