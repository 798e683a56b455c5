import { type RowKey, idOf } from "../table/data";
import type { Colouring, Filter, Recipe, Results, Structure } from "./data";
import { Hierarchy, type Item, groupsAround, isGroup } from "./hierarchy";
import { onPaths } from "./reach";
import { Readings } from "./readings";

/** What one view of the graph shows, apart from the DOM. */
export class GraphState {
  readonly tree: Hierarchy;
  readonly open = new Set<Item>();
  colouring: Colouring = "own";
  following = false;
  /** The item that the keyboard and the breadcrumb are on. */
  active: Item | undefined;
  selected: RowKey[] = [];
  own!: Readings;
  gain!: Readings;
  accumulated!: Readings;
  results!: Results;
  recipe!: Recipe;
  edited = new Set<number>();
  given = new Set<number>();
  private passing = { vertices: new Set<number>(), sites: new Set<number>() };
  private selectedVertices = new Set<number>();
  private readonly siteById: Map<string, number>;
  private readonly opByName: Map<string, number>;

  constructor(readonly structure: Structure) {
    this.tree = new Hierarchy(structure);
    this.siteById = new Map(structure.sites.map((_, site) => [idOf(this.keyOf(site)), site]));
    this.opByName = new Map(structure.ops.map((op, place) => [op.name, place]));
  }

  setData(recipe: Recipe, filter: Filter, results: Results): void {
    const { ops, outputs } = this.structure;
    const ends = outputs.flatMap(({ name }, place) =>
      filter.outputs.includes(name) ? [ops.length + place] : [],
    );
    const sites = new Set(filter.sites);
    this.passing = { vertices: new Set([...filter.ops, ...ends]), sites };
    [this.recipe, this.results, this.edited] = [recipe, results, new Set(recipe.edited)];
    this.given = new Set(recipe.given);
    const metric = results.metrics.nodes;
    this.own = new Readings(results.own, metric, metric.bar, (site) => sites.has(site));
    this.gain = new Readings(results.gain, metric, "gain", (site) => sites.has(site));
    this.accumulated = new Readings(results.accumulated, results.metrics.edges);
  }

  /** The numbers that the nodes show. */
  get shown(): Readings {
    return this.colouring === "gain" ? this.gain : this.own;
  }

  passes(item: Item): boolean {
    return item.vertices.some((vertex) => this.passing.vertices.has(vertex));
  }

  /** The item's sites that pass the filters. They are the ones that a click selects or flips. */
  sitesIn(item: Item): number[] {
    return this.tree.sitesIn(item).filter((site) => this.passing.sites.has(site));
  }

  keyOf(site: number): RowKey {
    const { name, stub } = this.structure.sites[site]!;
    return [name, stub];
  }

  /** Worst first, since the inspector shows the first. An op with no site is selected as itself. */
  keysIn(item: Item): RowKey[] {
    const sites = this.sitesIn(item);
    if (!sites.length) return item.kind === "op" && this.passes(item) ? [[item.name, ""]] : [];
    const first = this.shown.worst(sites)?.place ?? sites[0]!;
    return [first, ...sites.filter((site) => site !== first)].map((site) => this.keyOf(site));
  }

  leafOf(key: RowKey): Item | undefined {
    const site = this.siteById.get(idOf(key));
    return site === undefined
      ? this.tree.leaves[this.opByName.get(key[0]) ?? -1]
      : this.tree.leafOfSite(site);
  }

  get worstSite(): number | undefined {
    return (this.shown.worst(this.passing.sites) ?? this.own.worst(this.passing.sites))?.place;
  }

  get worstLeaf(): Item | undefined {
    const site = this.worstSite;
    return site === undefined ? undefined : this.tree.leafOfSite(site);
  }

  setSelected(keys: RowKey[]): void {
    this.selected = keys;
    this.selectedVertices = new Set(keys.flatMap((key) => this.leafOf(key)?.vertices ?? []));
  }

  /** An op is selected if any of its sites is, and a group if all its ops that have sites are. */
  isSelected(item: Item): boolean {
    if (!isGroup(item) || !this.holdsSelection(item)) return this.holdsSelection(item);
    const sites = this.sitesIn(item);
    return (
      sites.length > 0 && sites.every((site) => this.selectedVertices.has(this.structure.sites[site]!.op))
    );
  }

  holdsSelection(item: Item): boolean {
    return item.vertices.some((vertex) => this.selectedVertices.has(vertex));
  }

  /** The selection after a click on the item, which replaces it or toggles the item in it. */
  selectionWith(item: Item, how: "only" | "toggle"): RowKey[] {
    if (how === "only") return this.keysIn(item);
    const inside = new Set(item.vertices);
    const others = this.selected.filter((key) => !inside.has(this.leafOf(key)?.vertices[0] ?? -1));
    return this.isSelected(item) ? others : [...this.keysIn(item), ...others];
  }

  /** Where the error of the selection, or else of the worst site, goes. A tied weight errs in all its ops. */
  get lit(): Set<number> | undefined {
    if (!this.following) return undefined;
    const { sites, ops } = this.structure;
    const worst = this.selected.length ? undefined : this.worstSite;
    const chosen = [worst, ...this.selected.map((key) => this.siteById.get(idOf(key)))];
    const ties = new Set(chosen.map((site) => sites[site ?? -1]?.tie));
    const starts = [
      ...this.selectedVertices,
      ...sites.filter(({ tie }) => ties.has(tie)).map(({ op }) => op),
    ];
    const ends = [...this.passing.vertices].filter((vertex) => vertex >= ops.length);
    return starts.length ? onPaths(this.tree.sources, starts, ends) : undefined;
  }

  /** A group that holds nothing but another group opens that one too. */
  setOpen(group: Item, open: boolean): void {
    if (!open) return void this.open.delete(group);
    this.open.add(group);
    const [only, other] = group.children;
    if (only && !other && isGroup(only)) this.setOpen(only, true);
  }

  closeInside(group: Item): void {
    for (const item of this.open) {
      if (group === this.tree.root || groupsAround(item).includes(group)) this.open.delete(item);
    }
  }

  /** Opens the way to the item, and says whether any of it was closed. */
  reveal(item: Item): boolean {
    const closed = groupsAround(item).filter((group) => !this.open.has(group));
    for (const group of closed) this.open.add(group);
    return closed.length > 0;
  }
}
