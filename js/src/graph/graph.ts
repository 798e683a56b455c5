import { element, setAttribute } from "../dom";
import { type RowKey, idOf } from "../table/data";
import { Camera } from "./camera";
import type { Controls } from "./controls";
import type { Colouring, Filter, Recipe, Results, Structure } from "./data";
import { EdgeLayer } from "./edges";
import { type Item, groupsAround } from "./hierarchy";
import { listen } from "./input";
import { type Box, type Placement, place } from "./layout";
import { Legend } from "./legend";
import { NodeView } from "./node";
import { sceneOf } from "./scene";
import { GraphState } from "./state";
import { Toolbar } from "./toolbar";

/** Below this scale the text is hard to read, so only Fit and the user go there. */
const LEGIBLE = 0.8;

export interface GraphEvents {
  select?(keys: RowKey[]): void;
  flip?(keys: RowKey[], dtype: string): void;
  colour?(colouring: Colouring): void;
}

/** The model's ops in their modules. Only opening and closing lay it out: results change colours and texts. */
export class Graph implements Controls {
  readonly root = element("div", "qw-graph");
  readonly camera = new Camera();
  readonly state: GraphState;
  /** What is drawn, in the order of the tree. */
  items: Item[] = [];
  private readonly frames = element("div", "", { role: "none" });
  private readonly nodes = element("div", "", { role: "none" });
  private readonly edges = new EdgeLayer();
  private readonly legend = new Legend();
  private readonly toolbar: Toolbar;
  private readonly views = new Map<Item, NodeView>();
  private readonly resizes = new ResizeObserver(() => this.aim());
  private placement: Placement | undefined;
  /** What the camera is to do as soon as the graph has a size. */
  private nextShot: (() => void) | undefined;
  /** Whether the first ranking is still to open the way to its worst site. It must not once the user is at work. */
  private awaitsRanking = true;
  private filtered: string | undefined;

  constructor(
    structure: Structure,
    private readonly events: GraphEvents = {},
  ) {
    this.state = new GraphState(structure);
    this.toolbar = new Toolbar(this);
    const { viewport, world } = this.camera;
    viewport.setAttribute("aria-label", `The graph of ${structure.model}`);
    viewport.setAttribute("aria-multiselectable", "true");
    world.append(this.frames, this.edges.root, this.nodes);
    const stage = element("div", "qw-graph-stage", {}, viewport, this.toolbar.zoom);
    this.root.append(this.toolbar.root, stage, this.legend.root);
    for (const type of ["pointerdown", "keydown", "wheel"]) {
      stage.addEventListener(type, () => (this.awaitsRanking = false), { passive: true, capture: true });
    }
    this.resizes.observe(viewport);
    listen(this);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  /** A new filter leads to its worst site, and a selection that was made elsewhere is revealed. */
  show(recipe: Recipe, filter: Filter, results: Results, selected = this.state.selected): void {
    const { state } = this;
    state.setData(recipe, filter, results);
    const isNewFilter = this.filtered !== undefined && this.filtered !== filter.ops.join();
    this.filtered = filter.ops.join();
    const before = new Set(state.selected.map(idOf));
    const added = selected.find((key) => !before.has(idOf(key)));
    const kept = selected.length !== before.size || isNewFilter ? selected[0] : undefined;
    state.setSelected(selected);

    const key = added ?? kept;
    const isUnderPointer = this.camera.viewport.matches(":hover") && this.placement !== undefined;
    let target = key && state.leafOf(key);
    if (isNewFilter) target ??= state.worstLeaf ?? state.tree.leaves[filter.ops[0] ?? -1];
    else if (this.awaitsRanking && !isUnderPointer) target ??= state.worstLeaf;
    if (target) return this.reveal(target);
    if (this.placement) return this.draw();
    this.layOut();
    this.aim(() => this.camera.fit(this.placement!.whole, LEGIBLE, this.boxOf(this.items[0]!)));
  }

  colourBy(colouring: Colouring): void {
    this.state.colouring = colouring;
    this.draw();
    this.events.colour?.(colouring);
  }

  toggleFollowing(): void {
    this.state.following = !this.state.following;
    this.draw();
  }

  select(item: Item, how: "only" | "toggle"): void {
    this.state.active = item;
    this.announce(this.state.keysIn(item).length ? this.state.selectionWith(item, how) : this.state.selected);
  }

  deselect(): void {
    this.announce([]);
  }

  flip(item: Item, dtype: string): void {
    const keys = this.state.sitesIn(item).map((site) => this.state.keyOf(site));
    this.events.flip?.(keys, dtype);
  }

  /** Opens or closes a group. Its corner stays where it is, as far as its contents can be seen from there. */
  toggle(group: Item): void {
    this.state.setOpen(group, !this.state.open.has(group));
    this.state.active = group;
    this.layOut(group);
    this.camera.zoomOutFor(this.boxOf(group), LEGIBLE);
    this.camera.bringIn(this.boxOf(group));
  }

  moveTo(item: Item): void {
    this.state.active = item;
    this.draw();
    this.camera.bringIn(
      this.state.open.has(item) ? { ...this.boxOf(item), width: 0, height: 0 } : this.boxOf(item),
    );
    this.views.get(item)!.node.focus({ preventScroll: true });
  }

  goUpTo(module: Item): void {
    this.state.closeInside(module);
    this.state.active = module.parent && module;
    this.awaitsRanking = false;
    this.layOut();
    this.camera.fit(module.parent ? this.boxOf(module) : this.placement!.whole);
  }

  showWorst(): void {
    const worst = this.state.worstLeaf;
    if (!worst) return;
    this.reveal(worst);
    this.moveTo(worst);
  }

  fit(): void {
    this.camera.fit(this.placement!.whole);
  }

  itemAt(node: Element): Item | undefined {
    return this.items.find((item) => this.views.get(item)!.node.contains(node));
  }

  private announce(keys: RowKey[]): void {
    this.state.setSelected(keys);
    this.events.select?.(keys);
    this.draw();
  }

  private reveal(leaf: Item): void {
    this.awaitsRanking = false;
    this.state.active = leaf;
    const isLaidOutAnew = this.state.reveal(leaf) || !this.placement;
    if (isLaidOutAnew) this.layOut();
    else this.draw();
    const frame = () => {
      this.camera.fit(this.placement!.whole, LEGIBLE, this.boxOf(leaf));
      for (const item of [...groupsAround(leaf).slice(-1), leaf]) this.camera.bringIn(this.boxOf(item));
    };
    this.aim(isLaidOutAnew || this.nextShot ? frame : () => this.camera.bringIn(this.boxOf(leaf)));
  }

  private aim(shot = this.nextShot): void {
    this.nextShot = this.camera.isShown ? undefined : shot;
    if (!this.camera.isShown) return;
    if (shot) shot();
    else this.camera.look();
  }

  private boxOf(item: Item): Box {
    return this.placement!.boxes.get(item)!;
  }

  private layOut(anchor?: Item): void {
    const { state, views } = this;
    const before = anchor && this.boxOf(anchor);
    const scene = sceneOf(state.tree, state.open);
    const placement = (this.placement = place(state.tree.root, scene, state.open));
    this.items = scene.items;
    for (const [item, view] of views) {
      view.frame.remove();
      if (placement.boxes.has(item)) continue;
      view.node.remove();
      views.delete(item);
    }
    // Screen readers follow the DOM, so it is kept in order. The nodes that stay are not moved, and keep the focus.
    let next = this.nodes.firstChild;
    for (const [item, box] of placement.boxes) {
      const view = views.get(item) ?? new NodeView(item);
      views.set(item, view);
      view.place(box, state.open.has(item));
      if (state.open.has(item)) this.frames.append(view.frame);
      if (view.node === next) next = next.nextSibling;
      else this.nodes.insertBefore(view.node, next);
    }
    this.edges.place(placement);
    const after = anchor && this.boxOf(anchor);
    const shift = before && after ? { x: after.x - before.x, y: after.y - before.y } : { x: 0, y: 0 };
    this.draw();
    this.camera.setWhole(placement.whole, shift);
  }

  private draw(): void {
    const { state, views } = this;
    const { lit, active } = state;
    const tabStop =
      (active && [...groupsAround(active), active].findLast((item) => views.has(item))) ?? this.items[0];
    for (const [item, view] of views) {
      view.update(state, lit);
      setAttribute(view.node, "tabindex", item === tabStop ? "0" : "-1");
    }
    this.edges.update(state, lit);
    this.toolbar.update();
    this.legend.update(state);
    setAttribute(this.root, "data-colouring", state.colouring);
  }
}
