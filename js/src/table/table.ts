import { element, setAttribute, setText } from "../dom";
import { type Column, type Data, type RowKey, type Sort, idOf, longestBar } from "./data";
import { columnChoices, headings, markSorted, tracksOf } from "./header";
import { listen } from "./input";
import type { Line } from "./order";
import { ROW_HEIGHT, RowView } from "./row";
import { type Selecting, TableState } from "./state";

const SPARE_ROWS = 8;
let tablesMade = 0;

export interface TableEvents {
  select?(rows: RowKey[]): void;
  /** Flips are numbered, so that `settle` can say which of them the kernel has dealt with. */
  flip?(rows: RowKey[], dtype: string): number;
  scroll?(rows: RowKey[]): void;
}

/** A sortable table that keeps only the rows on screen in the DOM. */
export class Table {
  readonly state = new TableState();
  readonly header = element("div", "qw-header", { role: "row", "aria-rowindex": "1" });
  readonly body = element("div", "qw-body", { role: "rowgroup" });
  readonly grid = element("div", "qw-grid", { role: "grid", tabindex: "0", "aria-multiselectable": "true" });
  readonly root = element("div", "qw-table");
  editable = false;
  emptyText = "No rows.";
  private readonly empty = element("div", "qw-empty");
  private readonly count = element("span");
  private readonly resort = element("button", "qw-resort", { type: "button" }, "New results: sort again");
  private readonly choices = element("div", "qw-column-choices");
  private readonly views = new Map<string, RowView>();
  private readonly pending = new Map<string, { dtype: string; request: number }>();
  private readonly resizes = new ResizeObserver(() => this.draw());
  private readonly name = `qw-table-${tablesMade++}-${Math.random().toString(36).slice(2)}`;
  private longestBar = 0;

  constructor(
    label: string,
    private readonly events: TableEvents = {},
  ) {
    const menu = element(
      "details",
      "qw-column-menu",
      {},
      element("summary", "", {}, "Columns"),
      this.choices,
    );
    this.grid.setAttribute("aria-label", label);
    this.grid.append(this.header, this.body);
    this.root.style.setProperty("--qw-row-height", `${ROW_HEIGHT}px`);
    this.root.append(this.grid, this.empty, element("div", "qw-footer", {}, this.count, this.resort, menu));
    this.grid.addEventListener("scroll", () => this.draw("new rows"));
    this.resort.addEventListener("click", () => this.setSort(this.state.sort));
    menu.addEventListener("keydown", (event) => event.key === "Escape" && (menu.open = false));
    this.grid.addEventListener("pointerdown", () => (menu.open = false));
    this.resizes.observe(this.grid);
    listen(this);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  setColumns(columns: Column[]): void {
    this.state.columns = columns;
    this.choices.replaceChildren(...columnChoices(this.state, () => this.buildColumns()));
    this.buildColumns();
  }

  setData(data: Data): void {
    this.state.setData(data);
    this.longestBar = longestBar(data, this.state.shownColumns);
    this.draw();
  }

  setSort(sort: Sort | null): void {
    this.state.setSort(sort);
    this.draw();
  }

  /** Shows a selection made elsewhere, and scrolls to it if it is new. */
  setSelected(keys: RowKey[]): void {
    const { state } = this;
    const isNew = keys.length !== state.selected.size || keys.some((key) => !state.selected.has(idOf(key)));
    state.selected = new Set(keys.map(idOf));
    const first = keys.find((key) => state.data.rowOf(idOf(key)) !== undefined);
    if (isNew && first) state.activate(first);
    this.draw();
    if (isNew && first) this.scrollTo(state.placeOf(state.active));
  }

  select(line: Line, how: Selecting): void {
    const keys = this.state.select(line, how);
    this.events.select?.(keys);
    this.draw();
  }

  clearSelection(): void {
    this.state.selected = new Set();
    this.events.select?.([]);
    this.draw();
  }

  flip(line: Line, dtype: string): void {
    const request = this.events.flip?.(this.state.keysOf([line]), dtype);
    if (request !== undefined) this.pending.set(line.id, { dtype, request });
    this.draw();
  }

  /** Forgets the flips up to a request: the data now shows what became of them. */
  settle(upTo: number): void {
    for (const [id, { request }] of this.pending) if (request <= upTo) this.pending.delete(id);
    this.draw();
  }

  scrollTo(place: number): void {
    if (place < 0) return;
    const lowest = (place + 1) * ROW_HEIGHT - (this.grid.clientHeight - this.header.offsetHeight);
    this.grid.scrollTop = Math.min(place * ROW_HEIGHT, Math.max(lowest, this.grid.scrollTop));
    this.draw();
  }

  lineAt(node: Element): Line | undefined {
    const id = [...this.views].find(([, view]) => view.node.contains(node))?.[0];
    return this.state.lines[this.state.placeOf(id ?? null)];
  }

  nodeOf(line: Line): HTMLElement | undefined {
    return this.views.get(line.id)?.node;
  }

  /** Scrolling changes no row that is drawn already, so it only asks for the new ones. */
  draw(what: "all" | "new rows" = "all"): void {
    const { state, grid } = this;
    const { lines } = state;
    this.body.style.height = `${lines.length * ROW_HEIGHT}px`;
    const top = Math.floor(grid.scrollTop / ROW_HEIGHT);
    const bottom = top + Math.ceil(grid.clientHeight / ROW_HEIGHT);
    const first = Math.max(0, top - SPARE_ROWS);
    this.drawLines(lines.slice(first, bottom + SPARE_ROWS), first, what === "all");
    markSorted(this.header, state);
    setAttribute(grid, "aria-rowcount", String(lines.length + 1));
    this.root.classList.toggle("qw-grouped", state.isGrouped);
    const rows = state.data.ids.length;
    setText(this.count, `${rows.toLocaleString("en")} ${rows === 1 ? "row" : "rows"}`);
    setText(this.empty, rows ? "" : this.emptyText);
    this.resort.hidden = !state.outOfOrder;
    this.events.scroll?.(state.keysOf(lines.slice(top, bottom).filter((line) => line.module === undefined)));
  }

  private drawLines(lines: Line[], first: number, refresh: boolean): void {
    const { state, views, editable, pending, longestBar } = this;
    const wanted = new Set(lines.map((line) => line.id));
    for (const [id, { node }] of views) {
      if (wanted.has(id)) continue;
      if (node.contains(document.activeElement)) this.grid.focus({ preventScroll: true });
      node.remove();
      views.delete(id);
    }
    // Screen readers follow the DOM, so it is kept in the order shown. Moving a node drops its focus.
    const focused = this.body.contains(document.activeElement)
      ? (document.activeElement as HTMLElement)
      : null;
    let next = this.body.firstChild;
    lines.forEach((line, offset) => {
      const view = views.get(line.id) ?? new RowView(state.shownColumns);
      if (refresh || !views.has(line.id))
        view.update(line, first + offset, { state, editable, pending, longestBar });
      views.set(line.id, view);
      setAttribute(view.node, "id", line.id === state.active ? this.name : null);
      if (view.node === next) next = next.nextSibling;
      else this.body.insertBefore(view.node, next);
    });
    if (focused && focused !== document.activeElement) focused.focus({ preventScroll: true });
    setAttribute(this.grid, "aria-activedescendant", wanted.has(state.active ?? "") ? this.name : null);
  }

  private buildColumns(): void {
    const columns = this.state.shownColumns;
    const { template, width } = tracksOf(columns);
    this.grid.style.setProperty("--qw-tracks", template);
    this.grid.style.setProperty("--qw-width", `${width}px`);
    this.header.replaceChildren(
      ...headings(columns, (column) => {
        this.state.cycleSort(column);
        this.scrollTo(0);
      }),
    );
    this.views.clear();
    this.body.replaceChildren();
    this.longestBar = longestBar(this.state.data, columns);
    this.draw();
  }
}
