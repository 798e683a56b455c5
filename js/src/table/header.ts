import { element, setAttribute } from "../dom";
import type { Column } from "./data";
import type { TableState } from "./state";

const WIDTHS = { name: 170, text: 90, number: 84, dtype: 160 };

export const labelOf = (column: Column): string => column.label ?? column.key;

function widthOf(column: Column): number {
  const kind = column.kind ?? "number";
  return column.width ?? Math.max(column.bar ? 120 : WIDTHS[kind], 7 * labelOf(column).length + 28);
}

/** The CSS grid tracks of a row, and their least width. Names take most of the room that is left. */
export function tracksOf(columns: Column[]): { template: string; width: number } {
  const share = (column: Column) => (column.kind === "name" ? "2.5fr" : column.bar ? "1fr" : null);
  const track = (column: Column) =>
    `minmax(${widthOf(column)}px, ${share(column) ?? `${widthOf(column)}px`})`;
  return {
    template: columns.map(track).join(" "),
    width: columns.reduce((total, column) => total + widthOf(column), 0),
  };
}

export function headings(columns: Column[], onSort: (column: Column) => void): HTMLElement[] {
  return columns.map((column) => {
    const title = column.help ?? labelOf(column);
    const button = element("button", "", { type: "button", title }, labelOf(column));
    button.addEventListener("click", () => onSort(column));
    const kind = column.bar ? "bar" : (column.kind ?? "number");
    return element(
      "div",
      `qw-heading qw-heading-${kind}`,
      { role: "columnheader", "data-key": column.key },
      button,
    );
  });
}

export function markSorted(header: HTMLElement, { sort }: TableState): void {
  for (const heading of header.querySelectorAll<HTMLElement>("[role=columnheader]")) {
    const direction = sort?.descending ? "descending" : "ascending";
    setAttribute(heading, "aria-sort", sort && heading.dataset["key"] === sort.key ? direction : null);
  }
}

/** The entries of the menu that shows and hides columns; it doubles as their glossary. */
export function columnChoices(state: TableState, onChange: () => void): HTMLElement[] {
  return state.columns.slice(1).map((column) => {
    const box = element("input", "", { type: "checkbox" });
    box.checked = state.isShown(column);
    box.addEventListener("change", () => {
      state.show(column, box.checked);
      onChange();
    });
    const help = element("span", "", {}, column.help ?? "");
    return element("label", "", {}, box, element("b", "", {}, labelOf(column)), help);
  });
}
