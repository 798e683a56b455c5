import type { Structure } from "./data";
import { foldRuns } from "./folding";

/** An op, one of the model's outputs, or a group of ops: a module, or a fold of siblings. */
export interface Item {
  kind: "op" | "output" | "module" | "fold";
  /** An op's or an output's name, or a module's path. */
  name: string;
  /** The name within its module. */
  label: string;
  parent?: Item;
  children: Item[];
  /** The vertices in it: the ops, numbered in execution order, and after them the outputs. */
  vertices: number[];
  /** Whether all its ops are minor ones. */
  minor: boolean;
  /** If it is an expert, the tokens that calibration sent to it. */
  tokens?: number | undefined;
}

export const isGroup = (item: Item): boolean => item.children.length > 0;

/** The label, with that of its list where it is a bare number: `layers.3`. */
export function titleOf(item: Item): string {
  const module = groupsAround(item).findLast((group) => group.kind === "module");
  return module && /^\d+(?!\w)/.test(item.label) ? `${module.label}.${item.label}` : item.label;
}

/** The groups around an item, outermost first, without the root. */
export function groupsAround(item: Item): Item[] {
  return item.parent?.parent ? [...groupsAround(item.parent), item.parent] : [];
}

/** The model as a tree of modules, over the graph of its ops. */
export class Hierarchy {
  readonly root: Item;
  /** By vertex. */
  readonly leaves: Item[] = [];
  readonly sources: number[][];
  readonly sitesOf: number[][];

  constructor(readonly structure: Structure) {
    const { model, ops, outputs, sites } = structure;
    this.sources = [...ops.map((op) => op.sources), ...outputs.map((output) => [output.op])];
    this.sitesOf = this.sources.map(() => []);
    sites.forEach((site, place) => this.sitesOf[site.op]!.push(place));

    const experts = new Map(Object.entries(structure.experts ?? {}));
    const add = (kind: Item["kind"], name: string, parent?: Item, minor = false): Item => {
      const within = parent?.name && name.startsWith(`${parent.name}.`) ? parent.name.length + 1 : 0;
      const [label, tokens] = [name.slice(within), experts.get(name)];
      const item = { kind, name, label, children: [], vertices: [], minor, tokens };
      parent?.children.push(item);
      return item;
    };
    this.root = { ...add("module", ""), label: model };
    const modules = new Map([["", this.root]]);
    const moduleAt = (path: string): Item => {
      const outer = path.slice(0, Math.max(0, path.lastIndexOf(".")));
      if (!modules.has(path)) modules.set(path, add("module", path, moduleAt(outer)));
      return modules.get(path)!;
    };
    const addLeaf = (leaf: Item) => leaf.vertices.push(this.leaves.push(leaf) - 1);
    for (const op of ops) {
      const leaf = add("op", op.name, moduleAt(op.module), op.minor);
      leaf.label = op.label ?? leaf.label;
      addLeaf(leaf);
    }
    for (const module of modules.values()) module.children = foldRuns(module.children, this.sources);
    for (const output of outputs) addLeaf(add("output", output.name, this.root));
    adopt(this.root);
  }

  sitesIn(item: Item): number[] {
    return item.vertices.flatMap((vertex) => this.sitesOf[vertex]!);
  }

  leafOfSite(site: number): Item {
    return this.leaves[this.structure.sites[site]!.op]!;
  }
}

function adopt(group: Item): void {
  for (const child of group.children) {
    child.parent = group;
    if (isGroup(child)) adopt(child);
  }
  group.vertices = group.children.flatMap((child) => child.vertices);
}
