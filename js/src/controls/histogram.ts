/** A site's histogram, with its range as a two-handled slider; see `qwidget/widgets/controls/histogram.py`. */
import { element, setAttribute, setText } from "../dom";
import { formatNumber } from "../format";
import { type Grid, type Histogram, clippedShare, moveEnd, stepOf } from "../histogram/tradeoff";
import { type View, watch } from "../model";

interface State {
  site:
    | (Histogram & { name: number; source: string; grid: Grid | null; movable: boolean; given: boolean })
    | null;
  /** Counts the kernel's answers, so that a range it refused springs back. */
  settled: number;
}

const PLOT_HELP = "How many values lie where, on a log scale.";
const DRAG_HELP = " Drag a handle to trade clipping against rounding.";
const MOST_GRID_LINES = 32;
const KEY_FACTOR = 1.1;
const KEY_REST_MS = 400;

function shape(tag: string, className: string): SVGElement {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.setAttribute("class", className);
  return node;
}

/** The outline of the bins in a 100 by 100 box. Heights are logarithmic, so that one outlier still shows. */
function outline({ edges, counts }: Histogram, x: (value: number) => number): string {
  const least = Math.min(...counts.filter((count) => count > 0));
  const tallest = Math.log1p(Math.max(...counts) / least);
  const steps = counts.map((count, bin) => {
    const height = count > 0 ? Math.max(3, (94 * Math.log1p(count / least)) / tallest) : 0;
    return `V${100 - height}H${Math.max(x(edges[bin + 1]!), x(edges[bin]!) + 0.6)}`;
  });
  return `M${x(edges[0]!)},100${steps.join("")}V100Z`;
}

/** What a range that is being tried would do. A cap on many channels cannot tell what they clip besides. */
function draftText(histogram: Histogram, draft: Grid): string {
  const share = formatNumber(clippedShare(histogram, draft), "percent");
  if (!draft.widest) return `would clip ≈${share}`;
  const isWidest = draft.low <= draft.widest[0] && draft.high >= draft.widest[1];
  return isWidest ? "no cap; to go wider, untick Per channel" : `caps each channel; ≈${share} lies beyond`;
}

export function render({ model, el }: View<State>) {
  const svg = shape("svg", "qw-bins");
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  const [clipped, kept, lines] = ["qw-clipped", "qw-kept", "qw-grid-lines"].map((name) =>
    shape("path", name),
  );
  svg.append(lines!, clipped!, kept!);
  const ends = (["low", "high"] as const).map((end) => ({
    end,
    shade: element("div", `qw-shade qw-${end}`),
    handle: element("div", `qw-handle qw-${end}`, {
      role: "slider",
      "aria-label": `${end} end of the range`,
    }),
  }));
  const plot = element("div", "qw-plot", {}, svg, ...ends.flatMap(({ shade, handle }) => [shade, handle]));
  const [extent, caption] = [element("span", "qw-values"), element("span")];
  el.append(element("div", "qw-histogram", {}, plot, element("div", "qw-extent", {}, extent, caption)));

  /** The range being tried, until the kernel has answered. */
  let draft: Grid | null = null;
  let dragging = false;
  let keyTimer: ReturnType<typeof setTimeout> | undefined;
  let [left, right] = [0, 1];
  const x = (value: number) => (100 * (value - left)) / (right - left);

  function draw() {
    const site = model.get("site");
    el.hidden = !site;
    if (!site) return;
    setAttribute(plot, "title", PLOT_HELP + (site.movable ? DRAG_HELP : ""));
    const [smallest, largest] = [site.edges[0]!, site.edges.at(-1)!];
    if (!dragging) {
      // A symmetric range can be dragged out until it holds the larger tail.
      const reach = site.grid?.symmetric ? Math.max(-smallest, largest) : 0;
      const shown = draft ?? site.grid;
      const [from, to] = [
        Math.min(smallest, -reach, shown?.low ?? 0),
        Math.max(largest, reach, shown?.high ?? 0),
      ];
      const margin = (to - from || 1) * 0.05;
      [left, right] = [from - margin, to + margin];
    }
    const grid = draft ?? site.grid;
    const path = outline(site, x);
    for (const bins of [clipped!, kept!]) setAttribute(bins, "d", path);
    const half = grid ? stepOf(grid) / 2 : 0;
    const from = grid && smallest < grid.low - half ? x(grid.low - half) : 0;
    const to = grid && largest > grid.high + half ? x(grid.high + half) : 100;
    kept!.style.clipPath = `inset(0 ${100 - to}% 0 ${from}%) view-box`;
    const gridCaption = grid ? drawGrid(grid) : "";
    if (!grid) setAttribute(lines!, "d", null);
    el.classList.toggle("qw-draft", draft !== null);
    if (draft) {
      setText(extent, draftText(site, draft));
      setText(caption, draft.levels ? `step ${formatNumber(stepOf(draft))}` : "");
    } else {
      const [first, last] = [formatNumber(smallest), formatNumber(largest)];
      setText(extent, `${site.source}: ${smallest === largest ? `all ${first}` : `${first} to ${last}`}`);
      setText(caption, grid && site.given ? `◆ ${gridCaption || "their grid"}` : gridCaption);
    }
    for (const { end, shade, handle } of ends) {
      shade.hidden = handle.hidden = !grid;
      if (!grid) continue;
      shade.style.width = `${end === "low" ? x(grid.low) : 100 - x(grid.high)}%`;
      handle.style.left = `${x(grid[end])}%`;
      handle.dataset["value"] = formatNumber(grid[end]);
      handle.classList.toggle("qw-at-edge", end === "low" ? x(grid.low) < 18 : x(grid.high) > 82);
      setAttribute(handle, "aria-valuenow", String(grid[end]));
      setAttribute(handle, "aria-valuemin", String(left));
      setAttribute(handle, "aria-valuemax", String(right));
      setAttribute(handle, "aria-disabled", String(!site.movable));
      setAttribute(handle, "tabindex", site.movable ? "0" : null);
    }
  }

  /** Draws the grid's levels, or every nth where they would run together, and says which. */
  function drawGrid(grid: Grid): string {
    const every = Math.max(1, Math.ceil(grid.levels / MOST_GRID_LINES));
    const count = Math.ceil(grid.levels / every);
    const levels =
      grid.fixed?.lines ?? Array.from({ length: count }, (_, n) => grid.low + n * every * stepOf(grid));
    setAttribute(lines!, "d", levels.map((level) => `M${x(level)},0V100`).join(""));
    if (grid.fixed) return grid.fixed.several ? "their widest grid" : "";
    if (!count) return grid.widest ? "widest channel" : "";
    return every === 1 ? "1 step a line" : `${every} steps a line`;
  }

  function move(end: "low" | "high", to: number) {
    const grid = draft ?? model.get("site")?.grid;
    if (!grid) return;
    draft = moveEnd(grid, end, to, (right - left) / 1000);
    draw();
  }

  function commit() {
    clearTimeout(keyTimer);
    keyTimer = undefined;
    if (draft) model.send({ name: model.get("site")?.name, range: [draft.low, draft.high] });
  }

  for (const { end, handle } of ends) {
    handle.addEventListener("pointerdown", (event) => {
      if (!model.get("site")?.movable) return;
      dragging = true;
      handle.setPointerCapture(event.pointerId);
    });
    handle.addEventListener("pointermove", (event) => {
      if (!dragging) return;
      const box = plot.getBoundingClientRect();
      move(end, left + (right - left) * Math.max(0, Math.min(1, (event.clientX - box.left) / box.width)));
    });
    handle.addEventListener("lostpointercapture", () => {
      dragging = false;
      commit();
    });
    handle.addEventListener("keydown", (event) => {
      const grid = draft ?? model.get("site")?.grid;
      const direction = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 }[event.key];
      if (!grid || !direction) return;
      event.preventDefault();
      const outwards = direction === (end === "high" ? 1 : -1);
      const from = grid[end] || (end === "high" ? 1 : -1) * (right - left) * 0.01;
      move(end, outwards ? from * KEY_FACTOR : grid[end] / KEY_FACTOR);
      // A run of key presses is one edit.
      clearTimeout(keyTimer);
      keyTimer = setTimeout(commit, KEY_REST_MS);
    });
  }

  let name: number | undefined;
  let settled = model.get("settled");
  return watch(model, ["site", "settled"], () => {
    const answered = settled !== model.get("settled") && !dragging && keyTimer === undefined;
    // With nothing selected, another site may become the worst in mid-drag. The drag must not edit that one.
    if (answered || name !== model.get("site")?.name) [draft, dragging] = [null, false];
    [name, settled] = [model.get("site")?.name, model.get("settled")];
    draw();
  });
}
