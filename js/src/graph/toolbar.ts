import { element, setAttribute } from "../dom";
import { ZOOM_STEP } from "./camera";
import type { Controls } from "./controls";
import type { Colouring } from "./data";
import { type Item, groupsAround, isGroup } from "./hierarchy";

const COLOURINGS: Record<Colouring, string> = { own: "own error", gain: "gain from fixing", dtype: "dtype" };

function button(text: string, title: string, act: () => void, label?: string): HTMLButtonElement {
  const made = element("button", "", { type: "button", title, ...(label && { "aria-label": label }) }, text);
  made.addEventListener("click", act);
  return made;
}

/** The breadcrumb and the buttons above the drawing, and the zoom in its corner. */
export class Toolbar {
  readonly root: HTMLElement;
  readonly zoom: HTMLElement;
  private readonly crumbs = element("nav", "qw-crumbs", { "aria-label": "Breadcrumb" });
  private readonly colouring = element("select", "", { "aria-label": "Colour" });
  private readonly follow: HTMLButtonElement;
  private trail: Item[] = [];

  constructor(private readonly graph: Controls) {
    for (const [value, text] of Object.entries(COLOURINGS)) this.colouring.add(new Option(text, value));
    this.colouring.addEventListener("change", () => graph.colourBy(this.colouring.value as Colouring));
    const help = "Light the paths from the selected site to the outputs (F)";
    this.follow = button("Follow the error", help, () => graph.toggleFollowing());
    const colour = element("label", "", {}, "Colour", this.colouring);
    const fit = button("Fit", "Show all that is open (0)", () => graph.fit());
    this.root = element("div", "qw-graph-bar", {}, this.crumbs, colour, fit, this.follow);
    this.zoom = element(
      "div",
      "qw-graph-zoom",
      {},
      button("◎", "Go to the worst site (W)", () => graph.showWorst(), "Go to the worst site"),
      button("+", "Zoom in (+)", () => graph.camera.zoomBy(ZOOM_STEP), "Zoom in"),
      button("−", "Zoom out (−)", () => graph.camera.zoomBy(1 / ZOOM_STEP), "Zoom out"),
    );
  }

  update(): void {
    const { active, tree, colouring, following } = this.graph.state;
    if (this.colouring.value !== colouring) this.colouring.value = colouring;
    setAttribute(this.follow, "aria-pressed", String(following));

    const around = active ? [...groupsAround(active), active].filter(isGroup) : [];
    const trail = [tree.root, ...around.filter((item) => item.kind === "module")];
    // The crumbs that stay are kept, since one of them may have the focus.
    const differs = trail.findIndex((item, place) => item !== this.trail[place]);
    const kept = differs < 0 ? trail.length : differs;
    for (const crumb of [...this.crumbs.children].slice(kept)) crumb.remove();
    for (const item of trail.slice(kept)) {
      const title = `Show ${item.name || item.label}, with all inside it closed`;
      this.crumbs.append(button(item.label, title, () => this.graph.goUpTo(item)));
    }
    this.trail = trail;
  }
}
