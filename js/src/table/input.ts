import type { Line } from "./order";
import type { Selecting, TableState } from "./state";

/** What the pointer and the keyboard need of a table. */
export interface Controls {
  readonly state: TableState;
  readonly header: HTMLElement;
  readonly body: HTMLElement;
  readonly grid: HTMLElement;
  draw(): void;
  select(line: Line, how: Selecting): void;
  clearSelection(): void;
  flip(line: Line, dtype: string): void;
  scrollTo(place: number): void;
  lineAt(node: Element): Line | undefined;
  nodeOf(line: Line): HTMLElement | undefined;
}

const PAGE = 10;

/** Wires the pointer and the keyboard to a table. */
export function listen(table: Controls): void {
  const { body, grid, state } = table;
  const hold = (held: boolean) => {
    const moves = !held && state.outOfOrder;
    state.hold(held);
    if (moves) table.draw();
  };
  body.addEventListener("pointermove", () => hold(true));
  grid.addEventListener("pointerleave", () => hold(false));

  // The target is noted on the way down: by the time of the click, a filter's answer may have changed the rows.
  let pressed: { id: string; dtype: string | undefined } | undefined;
  const targetOf = (event: Event) => {
    const node = event.target as HTMLElement;
    const id = table.lineAt(node)?.id;
    const dtype = node.closest<HTMLElement>("[data-dtype]")?.dataset["dtype"];
    return id === undefined ? undefined : { id, dtype };
  };
  body.addEventListener("pointerdown", (event) => {
    hold(true);
    pressed = targetOf(event);
  });
  body.addEventListener("click", (event) => {
    const target = event.detail > 0 && pressed ? pressed : targetOf(event);
    pressed = undefined;
    const line = state.lines[state.placeOf(target?.id ?? null)];
    if (!target || !line) return;
    if (target.dtype) {
      state.active = line.id;
      table.flip(line, target.dtype);
      return;
    }
    const how = event.shiftKey ? "extend" : event.ctrlKey || event.metaKey ? "toggle" : "only";
    if (line.module !== undefined && how === "only") state.toggleModule(line.module);
    table.select(line, how);
  });

  grid.addEventListener("keydown", (event) => {
    if (table.header.contains(event.target as Node) || !onKey(table, event)) return;
    event.preventDefault();
    event.stopPropagation();
  });
}

/** Returns whether the key was the table's. */
function onKey(table: Controls, event: KeyboardEvent): boolean {
  const { state, grid } = table;
  const place = state.placeOf(state.active);
  const last = state.lines.length - 1;
  const moves: Record<string, number> = {
    ArrowDown: place + 1,
    ArrowUp: place - 1,
    PageDown: place + PAGE,
    PageUp: place - PAGE,
    Home: 0,
    End: last,
  };
  const move = moves[event.key];
  if (move !== undefined && last >= 0) {
    const to = Math.max(0, Math.min(last, move));
    grid.focus({ preventScroll: true });
    table.scrollTo(to);
    if (event.ctrlKey || event.metaKey) {
      state.active = state.lines[to]!.id;
      table.draw();
    } else {
      table.select(state.lines[to]!, event.shiftKey ? "extend" : "only");
    }
    return true;
  }
  if (event.key === "Escape" && state.selected.size) {
    table.clearSelection();
    return true;
  }
  const line = state.lines[place];
  if (!line) return false;
  if (event.key === "ArrowLeft" || event.key === "ArrowRight") {
    table.scrollTo(place);
    return focusDtype(table, line, event.key === "ArrowLeft" ? -1 : 1);
  }
  if (event.target !== grid) return false; // Enter and Space on a dtype button click it.
  if (event.key === " ") table.select(line, "toggle");
  else if (event.key === "Enter" && line.module !== undefined) state.toggleModule(line.module);
  else return false;
  table.draw();
  return true;
}

/** Moves along the line's dtype buttons, starting from the one that is pressed. */
function focusDtype(table: Controls, line: Line, step: number): boolean {
  const buttons = [...(table.nodeOf(line)?.querySelectorAll<HTMLElement>("[data-dtype]:enabled") ?? [])];
  const focused = buttons.indexOf(document.activeElement as HTMLElement);
  const from = focused >= 0 ? focused : buttons.findIndex((button) => button.ariaPressed === "true");
  buttons[Math.max(0, Math.min(buttons.length - 1, from + step))]?.focus();
  return buttons.length > 0;
}
