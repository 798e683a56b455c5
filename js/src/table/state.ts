import { type Column, Data, type RowKey, type Sort, idOf } from "./data";
import { type Line, groupedLines, rowLines, sortRows } from "./order";

export type Selecting = "only" | "toggle" | "extend";

/** What one view of a table shows, apart from the DOM: order, grouping, columns and selection. */
export class TableState {
  data = new Data();
  columns: Column[] = [];
  lines: Line[] = [];
  sort: Sort | null = null;
  selected = new Set<string>();
  /** The line that the keyboard is on, and the fixed end of a shift-selection. */
  active: string | null = null;
  private anchor: string | null = null;
  /** Whether the rows are out of order because they are being held. */
  outOfOrder = false;
  private held = false;
  private grouped = false;
  private order: number[] = [];
  private ranked = false;
  private readonly open = new Set<string>();
  private readonly chosen = new Map<string, boolean>();

  get shownColumns(): Column[] {
    return this.columns.filter((column) => this.isShown(column));
  }

  isShown(column: Column): boolean {
    return this.chosen.get(column.key) ?? !column.hidden;
  }

  show(column: Column, shown: boolean): void {
    this.chosen.set(column.key, shown);
  }

  setData(data: Data): void {
    const previous = this.data.ids;
    const sameRows = data.ids.length === previous.length && data.ids.every((id, row) => id === previous[row]);
    this.data = data;
    // An order made before any result came is not one that anybody is aiming at.
    if (this.held && sameRows && this.ranked) {
      this.outOfOrder = sortRows(data, this.sort).some((row, place) => row !== this.order[place]);
    } else {
      this.arrange();
    }
  }

  /** While held, new numbers do not move the rows, so that a click lands on the row it was aimed at. */
  hold(held: boolean): void {
    this.held = held;
    if (!held && this.outOfOrder) this.arrange();
  }

  setSort(sort: Sort | null): void {
    this.sort = sort;
    this.arrange();
  }

  /** The column's own direction, then the other, then execution order. */
  cycleSort(column: Column): void {
    const first = column.descending ?? false;
    if (this.sort?.key !== column.key) this.setSort({ key: column.key, descending: first });
    else this.setSort(this.sort.descending === first ? { key: column.key, descending: !first } : null);
  }

  setGrouped(grouped: boolean): void {
    if (grouped === this.grouped) return;
    this.grouped = grouped;
    this.layOut();
  }

  get isGrouped(): boolean {
    return this.grouped;
  }

  isOpen(module: string): boolean {
    return this.open.has(module);
  }

  toggleModule(module: string): void {
    if (!this.open.delete(module)) this.open.add(module);
    this.layOut();
  }

  /** Opens a row's module if need be, and makes the row the active line. */
  activate(key: RowKey): void {
    const module = this.data.text("module", this.data.rowOf(idOf(key)) ?? -1);
    if (this.grouped && !this.isOpen(module)) this.toggleModule(module);
    this.active = this.anchor = idOf(key);
  }

  placeOf(id: string | null): number {
    return this.lines.findIndex((line) => line.id === id);
  }

  keysOf(lines: Line[]): RowKey[] {
    return [...new Set(lines.flatMap((line) => line.rows))].map((row) => this.data.keys[row]!);
  }

  isSelected(line: Line): boolean {
    return line.rows.every((row) => this.selected.has(this.data.ids[row]!));
  }

  /** Selects as a file manager does, and returns the selection with the chosen line first. */
  select(line: Line, how: Selecting): RowKey[] {
    const own = line.rows.map((row) => this.data.ids[row]!);
    const from = this.placeOf(this.anchor);
    if (how === "toggle") {
      const others = [...this.selected].filter((id) => !own.includes(id));
      this.selected = new Set(this.isSelected(line) ? others : [...own, ...others]);
    } else if (how === "extend" && from >= 0) {
      const to = this.placeOf(line.id);
      const span = this.lines.slice(Math.min(from, to), Math.max(from, to) + 1);
      this.selected = new Set([...own, ...this.keysOf(span).map(idOf)]);
    } else {
      this.selected = new Set(own);
    }
    if (how !== "extend" || from < 0) this.anchor = line.id;
    this.active = line.id;
    return [...this.selected].flatMap((id) => {
      const row = this.data.rowOf(id);
      return row === undefined ? [] : [this.data.keys[row]!];
    });
  }

  arrange(): void {
    this.order = sortRows(this.data, this.sort);
    const first = this.order[0];
    const key = this.sort?.key ?? "";
    this.ranked =
      first !== undefined && (key in this.data.texts || !Number.isNaN(this.data.value(key, first)));
    this.outOfOrder = false;
    this.layOut();
  }

  private layOut(): void {
    const { data, order } = this;
    this.lines = this.grouped ? groupedLines(data, order, this.open) : rowLines(data, order);
  }
}
