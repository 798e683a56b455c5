import { type Hierarchy, type Item } from "./hierarchy";

/** All the dataflow from one drawn node to another. */
export interface Link {
  from: Item;
  to: Item;
  /** The edges between vertices that it stands for. */
  edges: [source: number, reader: number][];
}

/** What is drawn: the items in the order of the tree, and the links between those that are not open. */
export interface Scene {
  items: Item[];
  links: Link[];
}

export function sceneOf({ root, sources }: Hierarchy, open: ReadonlySet<Item>): Scene {
  const inside = (group: Item): Item[] =>
    group.children.flatMap((item) => (open.has(item) ? [item, ...inside(item)] : [item]));
  const items = inside(root);
  const places: number[] = [];
  items.forEach(
    (item, place) => open.has(item) || item.vertices.forEach((vertex) => (places[vertex] = place)),
  );

  const links = new Map<number, Link>();
  sources.forEach((feeding, reader) => {
    for (const source of feeding) {
      const [from, to] = [places[source]!, places[reader]!];
      if (from === to) continue;
      const key = from * items.length + to;
      if (!links.has(key)) links.set(key, { from: items[from]!, to: items[to]!, edges: [] });
      links.get(key)!.edges.push([source, reader]);
    }
  });
  return { items, links: [...links.values()] };
}
