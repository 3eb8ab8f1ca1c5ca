// The front end of ReviewControls. It renders the widget's state, and sends the user's events.

const ROW_HEIGHT_PX = 22;
const OVERSCAN_ROWS = 5; // rendered beyond each end of the viewport, for smooth scrolling
const DOUBLE_CLICK_MS = 500;
const COLUMN_TITLES = {
  name: "Recording",
  label: "Label",
  author: "Author",
  confidence: "Confidence",
  reason: "Reason",
};
const COLUMNS = Object.keys(COLUMN_TITLES);
const CURSOR_OFFSETS = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: 10, PageUp: -10 };
const SHORTCUT_BUTTONS = { a: "Accept", u: "Back" };
const SHORTCUT_HELP = "↑↓ move · A accept · 1-9 type · U back";
const NATURAL_ORDER = new Intl.Collator(undefined, { numeric: true });

/** Create an element. String children become text nodes, and are never parsed as markup. */
function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

function createSwatch(color) {
  return createElement("span", { class: "fl-swatch", style: `background: ${color}` });
}

function createCount(count) {
  return createElement("span", { class: "fl-muted" }, ` (${count.toLocaleString("en")})`);
}

function createCell(attributes, ...children) {
  return createElement("span", { role: "gridcell", ...attributes }, ...children);
}

/**
 * The virtualized list of recordings: only the rows in the viewport are in the DOM.
 *
 * A `row` is an index into the kernel's table. `order` holds the rows that pass the filters, sorted.
 */
class RecordingList {
  constructor(state, sendEvent) {
    this.state = state;
    this.sendEvent = sendEvent;
    this.sort = null; // the kernel's order, with the least certain row first
    this.order = [];
    this.selectedRows = new Set();
    this.cursorRow = this.anchorRow = null;
    this.pendingSelections = []; // sent to the kernel, and not yet echoed
    this.searchInput = createElement("input", {
      type: "search",
      "aria-label": "Find",
      placeholder: "Find",
      oninput: () => this.updateOrder(),
    });
    this.headerButtons = COLUMNS.map((column) => {
      const attributes = { "data-column": column, onclick: () => this.cycleSort(column) };
      return createElement("button", attributes, COLUMN_TITLES[column]);
    });
    this.body = createElement("div", { class: "fl-rows" });
    this.viewport = createElement("div", {
      class: "fl-viewport",
      tabindex: 0,
      role: "grid",
      "aria-label": "Recordings",
      "aria-multiselectable": true,
      onscroll: () => this.renderRows(),
    });
    this.viewport.append(this.body);
    const header = createElement("div", { class: "fl-header" }, ...this.headerButtons);
    this.element = createElement("div", { class: "fl-list" }, header, this.viewport);
  }

  /** Cycle the sort by `column` through ascending, descending and the kernel's order. */
  cycleSort(column) {
    if (this.sort?.column !== column) this.sort = { column, sign: 1 };
    else this.sort = this.sort.sign === 1 ? { column, sign: -1 } : null;
    for (const button of this.headerButtons) {
      const direction = this.sort?.sign === 1 ? "ascending" : "descending";
      const isSorted = button.dataset.column === this.sort?.column;
      button.setAttribute("aria-sort", isSorted ? direction : "none");
    }
    this.updateOrder();
    this.viewport.scrollTop = 0;
  }

  /** Filter the rows by the selected type and the search query, sort them, and render them. */
  updateOrder() {
    const table = this.state.get("rows");
    const { type } = this.state.get("selection");
    const query = this.searchInput.value.toLowerCase();
    const matchesQuery = (row) =>
      COLUMNS.some((column) => `${table[column][row]}`.toLowerCase().includes(query));
    this.order = [...(table.name ?? []).keys()].filter(
      (row) => (!type || table.label[row] === type) && (!query || matchesQuery(row)),
    );
    if (this.sort) {
      const values = table[this.sort.column];
      const compare = this.sort.column === "confidence" ? (a, b) => a - b : NATURAL_ORDER.compare;
      const rowsWithValue = this.order.filter((row) => values[row] !== null);
      const nullRows = this.order.filter((row) => values[row] === null);
      rowsWithValue.sort((a, b) => this.sort.sign * compare(values[a], values[b]));
      this.order = [...rowsWithValue, ...nullRows];
    }
    this.body.style.height = `${this.order.length * ROW_HEIGHT_PX}px`;
    this.renderRows();
  }

  renderRows() {
    const { scrollTop, clientHeight } = this.viewport;
    const start = Math.max(Math.floor(scrollTop / ROW_HEIGHT_PX) - OVERSCAN_ROWS, 0);
    const rowCount = Math.ceil(clientHeight / ROW_HEIGHT_PX) + 2 * OVERSCAN_ROWS;
    const colors = new Map(this.state.get("types").map((type) => [type.label, type.color]));
    const rows = this.order.slice(start, start + rowCount);
    this.body.replaceChildren(...rows.map((row, i) => this.createRow(row, start + i, colors)));
  }

  createRow(row, displayIndex, colors) {
    const table = this.state.get("rows");
    const [name, label, author, confidence, reason] = COLUMNS.map((column) => table[column][row]);
    const labelText = createElement("span", { class: "fl-path" }, createElement("bdi", {}, label));
    const meter = createElement("span", { class: "fl-meter", style: `width: ${40 * confidence}px` });
    const cells = [
      createCell({ title: name, class: "fl-path" }, createElement("bdi", {}, name)),
      createCell({ title: label, class: "fl-label" }, createSwatch(colors.get(label)), labelText),
      createCell({ title: author }, author),
      confidence === null ? createCell({}) : createCell({}, confidence.toFixed(2), meter),
      createCell({ title: reason }, reason),
    ];
    const attributes = {
      role: "row",
      class: table.suspect[row] ? "fl-row fl-suspect" : "fl-row",
      style: `top: ${displayIndex * ROW_HEIGHT_PX}px; height: ${ROW_HEIGHT_PX}px`,
      "aria-selected": this.selectedRows.has(row),
      // Not onclick, since the row may be replaced before the mouse button is released.
      onmousedown: (event) => {
        event.preventDefault();
        this.viewport.focus({ preventScroll: true });
        this.selectRow(row, event);
      },
    };
    return createElement("div", attributes, ...cells);
  }

  selectRow(row, { shiftKey, ctrlKey, metaKey }) {
    let rows = [row];
    const bounds = [this.anchorRow, row].map((bound) => this.order.indexOf(bound));
    if (shiftKey && bounds[0] >= 0) {
      rows = this.order.slice(Math.min(...bounds), Math.max(...bounds) + 1);
    } else if (ctrlKey || metaKey) {
      rows = [...this.selectedRows].filter((other) => other !== row);
      if (!this.selectedRows.has(row)) rows.push(row);
    }
    if (!this.sendEvent({ rows })) return;
    this.pendingSelections.push(`${rows}`);
    if (!shiftKey) this.anchorRow = row;
    this.highlightRows(rows, row);
  }

  moveCursor(offset, { shiftKey }) {
    const index = this.order.indexOf(this.cursorRow) + offset;
    const row = this.order[Math.min(Math.max(index, 0), this.order.length - 1)];
    if (row !== undefined) this.selectRow(row, { shiftKey });
  }

  /** Highlight the kernel's selection, unless a later selection by the user is still pending. */
  syncSelection(rows) {
    const index = this.pendingSelections.indexOf(`${rows}`);
    this.pendingSelections = index < 0 ? [] : this.pendingSelections.slice(index + 1);
    if (this.pendingSelections.length === 0) this.highlightRows(rows);
  }

  /** Highlight `rows`, and scroll the cursor's row into view. */
  highlightRows(rows, cursorRow) {
    this.selectedRows = new Set(rows);
    const keepsCursor = this.selectedRows.has(this.cursorRow);
    this.cursorRow = cursorRow ?? (keepsCursor ? this.cursorRow : rows[0]);
    if (!this.selectedRows.has(this.anchorRow)) this.anchorRow = this.cursorRow;
    const top = this.order.indexOf(this.cursorRow) * ROW_HEIGHT_PX;
    const { scrollTop, clientHeight } = this.viewport;
    if (top >= 0 && clientHeight) {
      const minScrollTop = top + ROW_HEIGHT_PX - clientHeight;
      this.viewport.scrollTop = Math.max(Math.min(scrollTop, top), minScrollTop);
    }
    this.renderRows();
  }

  /** Return the row after the last selected one in the displayed order, or null. */
  getNextRow() {
    return this.order[this.order.findLastIndex((row) => this.selectedRows.has(row)) + 1] ?? null;
  }
}

class ReviewControls {
  constructor(state, root) {
    this.state = state;
    this.root = root;
    this.lastClick = {};
    this.list = new RecordingList(state, (event) => this.sendEvent(event));
    this.list.viewport.onkeydown = (event) => this.handleKey(event);

    this.toolbarButtons = createElement("span");
    this.status = createElement("span", { class: "fl-status fl-muted" });
    this.toolbar = createElement("div", { class: "fl-toolbar fl-line" });
    this.toolbar.append(this.toolbarButtons, this.list.searchInput, this.status);
    this.legend = createElement("div", { class: "fl-types fl-line" });

    this.selectionText = createElement("span");
    this.channelMenu = createElement("select", {
      "aria-label": "Channel",
      onchange: () => this.sendEvent({ channel: this.channelMenu.selectedIndex }),
    });
    const selection = createElement("div", { class: "fl-selection" });
    selection.append(this.selectionText, this.channelMenu);

    const datalistId = `fl-names-${Math.random().toString(36).slice(2)}`;
    this.nameOptions = createElement("datalist", { id: datalistId });
    this.nameInput = createElement("input", {
      "aria-label": "Name",
      placeholder: "Name",
      list: datalistId,
      oninput: () => this.sendEvent({ name: this.nameInput.value }),
      onkeydown: (event) => {
        if (event.key === "Enter" && !event.repeat) this.sendPress(this.getDefaultAction());
      },
    });
    this.startInput = createElement("input", {
      type: "number",
      min: 0,
      step: "any",
      placeholder: "start",
      onchange: () => this.sendEvent({ start: this.getStartSeconds() }),
    });
    this.startField = createElement("label", { title: "Or click the waveform" }, "From (s) ");
    this.startField.append(this.startInput);
    this.actionButtons = createElement("span");
    const helpAttributes = { class: "fl-shortcuts fl-muted", title: "Shortcuts in the list" };
    this.shortcutHelp = createElement("span", helpAttributes, SHORTCUT_HELP);
    this.actions = createElement("div", { class: "fl-actions fl-line" });
    this.actions.append(this.nameInput, this.nameOptions, this.startField);
    this.actions.append(this.actionButtons, this.shortcutHelp);
    this.prompt = createElement("div", { class: "fl-actions fl-line", role: "alert" });

    root.append(this.toolbar, this.legend, this.list.element, selection, this.actions, this.prompt);
  }

  /** Send `event` and return true, unless a press is pending and the display is thus stale. */
  sendEvent(event) {
    if (this.root.classList.contains("fl-busy")) return false;
    this.state.send(event);
    return true;
  }

  sendPress(buttonName, name = this.nameInput.value) {
    const start = this.getStartSeconds();
    const event = { press: buttonName, name, start, next: this.list.getNextRow() };
    if (this.sendEvent(event)) this.root.classList.add("fl-busy");
  }

  getStartSeconds() {
    const { disabled, value, valueAsNumber } = this.startInput;
    return disabled || value === "" ? null : valueAsNumber;
  }

  getDefaultAction() {
    return this.state.get("actions").find((action) => action.primary).name;
  }

  handleKey(event) {
    const offset = CURSOR_OFFSETS[event.key];
    const type = this.state.get("types")[Number(event.key) - 1];
    const buttonName = SHORTCUT_BUTTONS[event.key.toLowerCase()];
    if (event.ctrlKey || event.metaKey || event.altKey || !(offset || type || buttonName)) return;
    event.preventDefault();
    if (offset) this.list.moveCursor(offset, event);
    else if (event.repeat) return;
    else if (type) this.sendPress("Label selection", type.label);
    else this.sendPress(buttonName);
  }

  createButton({ name, tooltip = "", enabled = true, primary = false }) {
    const onclick = (event) => {
      const last = this.lastClick;
      this.lastClick = { name, time: event.timeStamp };
      const isRepeated = last.name === name && event.timeStamp - last.time < DOUBLE_CLICK_MS;
      if (event.detail > 1 || isRepeated) return;
      this.sendPress(name);
      this.list.viewport.focus({ preventScroll: true });
    };
    const attributes = { title: tooltip, class: primary ? "fl-primary" : "", onclick };
    const button = createElement("button", attributes, name);
    button.disabled = !enabled;
    return button;
  }

  /** Reuse the elements if the names are unchanged: a button replaced during a click misses it. */
  renderButtons(container, buttons) {
    const elements = [...container.children];
    const currentNames = elements.map((element) => element.textContent).join("\n");
    if (currentNames !== buttons.map((button) => button.name).join("\n")) {
      container.replaceChildren(...buttons.map((button) => this.createButton(button)));
      return;
    }
    buttons.forEach(({ tooltip, enabled, primary }, i) => {
      Object.assign(elements[i], { title: tooltip, disabled: !enabled });
      elements[i].classList.toggle("fl-primary", primary);
    });
  }

  renderToolbar() {
    this.renderButtons(this.toolbarButtons, this.state.get("toolbar"));
    this.status.textContent = this.status.title = this.state.get("status");
    this.toolbar.hidden = this.toolbarButtons.children.length === 0;
  }

  renderLegend() {
    const types = this.state.get("types");
    const hasList = !this.list.element.hidden;
    const chips = types.map(({ label, color, count }, i) => {
      const onclick = (event) => {
        if (event.detail <= 1) this.sendEvent({ type: label }); // a double click counts once
      };
      const title = i < 9 && hasList ? `${label} (key ${i + 1})` : label;
      const attributes = { title, "data-label": label, onclick };
      return createElement("button", attributes, createSwatch(color), label, createCount(count));
    });
    if (hasList) {
      const totalCount = types.reduce((sum, type) => sum + type.count, 0);
      const onclick = () => this.sendEvent({ type: null });
      chips.unshift(createElement("button", { onclick }, "All", createCount(totalCount)));
    }
    this.legend.replaceChildren(...chips);
    const options = types.map(({ label }) => createElement("option", { value: label }));
    this.nameOptions.replaceChildren(...options);
    this.highlightType();
    this.list.updateOrder(); // the rows may have changed too, and their event may arrive later
  }

  highlightType() {
    const { type } = this.state.get("selection");
    for (const chip of this.legend.children) {
      chip.setAttribute("aria-pressed", (chip.dataset.label ?? null) === (type ?? null));
    }
  }

  renderList() {
    const hidden = !this.state.get("rows").name;
    const elements = [this.list.element, this.list.searchInput, this.shortcutHelp, this.startField];
    for (const element of elements) element.hidden = hidden;
    this.list.updateOrder();
  }

  renderSelection() {
    const { title = "", detail = "", rows = [], start } = this.state.get("selection");
    const detailText = createElement("span", { class: "fl-muted" }, detail);
    this.selectionText.replaceChildren(createElement("b", {}, title), " ", detailText);
    this.selectionText.title = detail;
    this.startInput.disabled = start === undefined;
    this.startInput.value = start ?? "";
    this.highlightType();
    this.list.updateOrder();
    this.list.syncSelection(rows);
  }

  renderChannelMenu() {
    const { names = [], selected } = this.state.get("channels");
    this.channelMenu.replaceChildren(...names.map((name) => createElement("option", {}, name)));
    this.channelMenu.selectedIndex = selected;
    this.channelMenu.hidden = names.length === 0;
  }

  renderActions() {
    const prompt = this.state.get("prompt");
    this.renderButtons(this.actionButtons, this.state.get("actions"));
    const buttons = [{ name: "Overwrite" }, { name: "Cancel", primary: true }];
    const promptText = createElement("span", { class: "fl-prompt" }, prompt);
    this.prompt.replaceChildren(promptText, ...buttons.map((button) => this.createButton(button)));
    this.actions.hidden = Boolean(prompt) || this.actionButtons.children.length === 0;
    this.prompt.hidden = !prompt;
  }
}

async function render({ model, el }) {
  const state = await model.widget_manager.get_model(model.get("_state_id"));
  el.classList.add("fl-review");
  el.dataset.lmSuppressShortcuts = "true"; // otherwise the A key inserts a cell in JupyterLab
  el.append(createElement("style", {}, model.get("_style")));
  const controls = new ReviewControls(state, el);
  const handlers = {
    "change:rows": () => controls.renderList(),
    "change:toolbar change:status": () => controls.renderToolbar(),
    "change:types": () => controls.renderLegend(),
    "change:selection": () => controls.renderSelection(),
    "change:channels": () => controls.renderChannelMenu(),
    "change:actions change:prompt": () => controls.renderActions(),
    "change:handled_count": () => el.classList.remove("fl-busy"),
  };
  for (const [events, handler] of Object.entries(handlers)) {
    state.on(events, handler, controls);
    handler();
  }
  const { list } = controls;
  const resizeObserver = new ResizeObserver(() => list.highlightRows([...list.selectedRows]));
  resizeObserver.observe(list.viewport);
  return () => {
    state.off(null, null, controls);
    resizeObserver.disconnect();
  };
}

export default { render };
