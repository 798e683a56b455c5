import { element, setAttribute, setText } from "../dom";
import { type DtypeButton, isPressed, sharedButtons } from "../dtypes";
import { formatNumber, splitAtBlock } from "../format";
import { markGiven, markRepaired } from "../marks";
import { type Column, type Data, errorSize } from "./data";
import type { Line } from "./order";
import type { TableState } from "./state";

export const ROW_HEIGHT = 26;

const STATE_NOTES = {
  measured: "",
  estimate: "(estimated from gradients)",
  stale: "(from before the last edit)",
  failed: "Quantized like this, the model fails or its output changes shape.",
  empty: "",
  undefined: "The float model itself gives NaN or infinity at this output, so there is no error to measure.",
};
const STATE_TEXTS: Record<string, string> = { failed: "fails", undefined: "NaN" };

/** What every row needs to know in order to draw itself. */
export interface RowContext {
  state: TableState;
  longestBar: number;
  editable: boolean;
  /** The dtype last clicked on each line, until the kernel has answered. */
  pending: ReadonlyMap<string, { dtype: string }>;
}

type Cell = (line: Line, context: RowContext) => void;

/** One line's DOM. It is built once and updated in place, so a click never lands on a node that is gone. */
export class RowView {
  readonly node = element("div", "qw-row", { role: "row" });
  private readonly cells: Cell[];

  constructor(columns: Column[]) {
    this.cells = columns.map((column) => {
      const kind = column.kind ?? "number";
      const node = element("div", `qw-cell qw-cell-${kind}`, { role: "gridcell", "data-key": column.key });
      this.node.append(node);
      return { name: nameCell, text: textCell, number: numberCell, dtype: dtypeCell }[kind](node, column);
    });
  }

  update(line: Line, place: number, context: RowContext): void {
    const { node } = this;
    const { state } = context;
    const [op, stub] = state.data.keys[line.rows[0]!]!;
    const isRow = line.module === undefined;
    setAttribute(node, "data-op", isRow ? op : null);
    setAttribute(node, "data-stub", isRow ? stub : null);
    setAttribute(node, "data-module", line.module ?? null);
    setAttribute(node, "aria-expanded", isRow ? null : String(state.isOpen(line.module!)));
    setAttribute(node, "aria-selected", String(state.isSelected(line)));
    setAttribute(node, "aria-rowindex", String(place + 2));
    node.style.top = `${place * ROW_HEIGHT}px`;
    for (const cell of this.cells) cell(line, context);
  }
}

/** The text that all the rows share, if they do. */
function sharedText(data: Data, key: string, rows: number[]): string {
  const first = data.text(key, rows[0]!);
  return rows.every((row) => data.text(key, row) === first) ? first : "";
}

function nameCell(node: HTMLElement, column: Column): Cell {
  const [head, tail] = [element("bdi"), element("bdi")];
  const parts = [element("span", "qw-name", {}, head), element("span", "qw-name", {}, tail)];
  const count = element("span", "qw-count");
  const repaired = element("span", "qw-repaired");
  node.append(element("span", "qw-name-parts", {}, ...parts), count, repaired);
  return (line, { state }) => {
    const isRow = line.module === undefined;
    const text = isRow ? state.data.text(column.key, line.rows[0]!) : line.module || "(top level)";
    const [block, rest] = splitAtBlock(text);
    setText(head, block);
    setText(tail, rest);
    const repairs = isRow ? state.data.text("repairs", line.rows[0]!) : "";
    setText(count, isRow ? "" : String(line.rows.length));
    markRepaired(repaired, repairs);
    setAttribute(node, "title", text);
  };
}

function textCell(node: HTMLElement, column: Column): Cell {
  return (line, { state }) => {
    const text = sharedText(state.data, column.key, line.rows);
    setText(node, text);
    setAttribute(node, "title", text);
  };
}

/** A module's heading shows its worst row's error. */
function worstRow(data: Data, { key, bar }: Column, line: Line): number | undefined {
  if (line.module === undefined) return line.rows[0];
  if (!bar) return undefined;
  const size = (row: number) => errorSize(data.value(key, row), bar);
  return line.rows.reduce((worst, row) =>
    size(row) > size(worst) || Number.isNaN(size(worst)) ? row : worst,
  );
}

function numberCell(node: HTMLElement, column: Column): Cell {
  const text = element("span", "qw-value", { "data-format": column.format ?? "number" });
  const bar = element("span", `qw-bar qw-tone-${column.tone ?? "error"}`);
  node.append(text);
  if (column.bar) node.append(element("span", "qw-track", {}, bar));
  return (line, { state: { data }, longestBar }) => {
    const row = worstRow(data, column, line);
    const value = row === undefined ? NaN : data.value(column.key, row);
    const known = row === undefined ? "empty" : data.state(column.key, row);
    const state = Number.isNaN(value) && !STATE_TEXTS[known] ? "empty" : known;
    const digits = formatNumber(value, column.format, column.bar === "gain");
    setText(
      text,
      STATE_TEXTS[state] ?? (state === "estimate" && Number.isFinite(value) ? `≈${digits}` : digits),
    );
    setAttribute(node, "data-state", state);
    setAttribute(node, "title", `${digits && value} ${STATE_NOTES[state]}`.trim() || null);
    if (!column.bar) return;
    const size = errorSize(value, column.bar);
    node.classList.toggle("qw-no-error", size === 0);
    bar.style.width = `${size > 0 ? 100 * Math.min(1, size / longestBar) : 0}%`;
  };
}

function dtypeButton([dtype, label, title]: DtypeButton): HTMLButtonElement {
  const attributes = { type: "button", tabindex: "-1", "data-dtype": dtype, "aria-label": title, title };
  return element("button", "", attributes, label);
}

/** A module offers the buttons that all its rows have. */
function dtypeCell(node: HTMLElement, column: Column): Cell {
  const group = element("span", "qw-dtypes", { role: "group", "aria-label": "dtype" });
  const other = element("span", "qw-other-dtype");
  const mark = element("span", "qw-what-if-mark", {
    title: "A what-if: the backend's target cannot run this",
  });
  const given = element("span", "qw-given");
  node.append(group, given, other, mark);
  let shown = "";
  let buttons: HTMLButtonElement[] = [];
  return (line, { state, editable, pending }) => {
    const sets = line.rows.map((row) => column.buttons?.[state.data.value("button_set", row)] ?? []);
    const offered = line.module === undefined ? sets[0]! : sharedButtons(sets);
    if (offered.join() !== shown) group.replaceChildren(...(buttons = offered.map(dtypeButton)));
    shown = offered.join();
    const pressed = offered.find((offer) =>
      line.rows.every((row, place) => isPressed(offer, sets[place]!, state.data.text(column.key, row))),
    );
    for (const [place, button] of buttons.entries()) {
      setAttribute(button, "aria-pressed", String(offered[place] === pressed));
      button.disabled = !editable;
      button.classList.toggle("qw-pending", button.dataset["dtype"] === pending.get(line.id)?.dtype);
    }
    setText(other, pressed ? "" : sharedText(state.data, column.key, line.rows));
    markGiven(
      given,
      line.rows.filter((row) => state.data.value("given", row) === 1).length,
      line.rows.length,
    );
    const isWhatIf = line.rows.some((row) => state.data.value("what_if", row) === 1);
    setText(mark, isWhatIf ? "?" : "");
    node.classList.toggle(
      "qw-edited",
      line.rows.some((row) => state.data.value("edited", row) === 1),
    );
  };
}
