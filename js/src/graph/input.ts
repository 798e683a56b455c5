import { ZOOM_STEP } from "./camera";
import type { Controls } from "./controls";
import { type Item, isGroup } from "./hierarchy";

/** A press that moves further than this pans, and is no click. */
const DRAG_PIXELS = 4;
const PAN_PIXELS = 80;
const ARROWS: Record<string, [number, number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** Wires the pointer and the keyboard to a graph. */
export function listen(graph: Controls): void {
  const { camera } = graph;
  const { viewport } = camera;
  let press: { x: number; y: number } | undefined;
  let dragged = false;
  viewport.addEventListener("pointerdown", (event) => {
    dragged = false;
    const isOnScrollBar = event.target === viewport;
    const pans = event.button === 0 && event.pointerType !== "touch" && !isOnScrollBar;
    press = pans ? { x: event.clientX, y: event.clientY } : undefined;
  });
  viewport.addEventListener("pointermove", ({ clientX: x, clientY: y, buttons, pointerId }) => {
    if (!press || !buttons || (!dragged && Math.hypot(x - press.x, y - press.y) < DRAG_PIXELS)) return;
    dragged = true;
    viewport.setPointerCapture(pointerId);
    camera.panBy(press.x - x, press.y - y);
    press = { x, y };
  });
  viewport.addEventListener("pointerup", () => (press = undefined));
  const zoom = (event: WheelEvent) => {
    if (!event.ctrlKey && !event.metaKey) return; // A pinch on a touchpad comes with Ctrl.
    event.preventDefault();
    const steps = Math.max(-1, Math.min(1, -event.deltaY / 25));
    camera.zoomBy(ZOOM_STEP ** steps, { x: event.clientX, y: event.clientY });
  };
  viewport.addEventListener("wheel", zoom, { passive: false });

  viewport.addEventListener("click", (event) => {
    // The second half of a double click would undo the first, or hit a button that the first brought up.
    if ((dragged && event.detail > 0) || event.detail > 1) return;
    const target = event.target as Element;
    const item = graph.itemAt(target);
    const dtype = target.closest<HTMLElement>("[data-dtype]")?.dataset["dtype"];
    if (!item) return;
    if (dtype) graph.flip(item, dtype);
    else if (target.closest(".qw-node-twist")) graph.toggle(item);
    else if (event.ctrlKey || event.metaKey || event.shiftKey) graph.select(item, "toggle");
    else choose(graph, item);
  });

  viewport.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !onKey(graph, event)) return;
    event.preventDefault();
    event.stopPropagation();
  });
}

/** As in the table, a module is selected as it opens. Its arrow opens it and leaves the selection alone. */
function choose(graph: Controls, item: Item): void {
  if (isGroup(item)) graph.toggle(item);
  if (item.kind === "op" || item.kind === "module") graph.select(item, "only");
}

/** Returns whether the key was the graph's. */
function onKey(graph: Controls, event: KeyboardEvent): boolean {
  const { camera, state, items } = graph;
  const target = event.target as HTMLElement;
  const item = graph.itemAt(target);
  const arrow = ARROWS[event.key];
  const goTo = (to: Item | undefined) => to?.parent && graph.moveTo(to);
  const isOnButton = target.matches("[data-dtype]");
  const actions: Record<string, () => unknown> = {
    "+": () => camera.zoomBy(ZOOM_STEP),
    "=": () => camera.zoomBy(ZOOM_STEP),
    "-": () => camera.zoomBy(1 / ZOOM_STEP),
    "0": () => graph.fit(),
    f: () => graph.toggleFollowing(),
    w: () => graph.showWorst(),
    Escape: () => graph.deselect(),
    Home: () => goTo(items[0]),
    End: () => goTo(items.at(-1)),
    ...(item && {
      ArrowDown: () => goTo(items[items.indexOf(item) + 1]),
      ArrowUp: () => goTo(items[items.indexOf(item) - 1]),
      ArrowRight: () =>
        isGroup(item) && !state.open.has(item) ? graph.toggle(item) : goTo(item.children[0]),
      ArrowLeft: () => (state.open.has(item) ? graph.toggle(item) : goTo(item.parent)),
    }),
    ...(item && !isOnButton && { Enter: () => choose(graph, item), " ": () => graph.select(item, "toggle") }),
    ...(isOnButton && {
      ArrowRight: () => (target.nextElementSibling as HTMLElement | null)?.focus(),
      ArrowLeft: () => (target.previousElementSibling as HTMLElement | null)?.focus(),
    }),
  };
  const pan = arrow && event.shiftKey && (() => camera.panBy(arrow[0] * PAN_PIXELS, arrow[1] * PAN_PIXELS));
  const action = pan || actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  action?.();
  return action !== undefined;
}
