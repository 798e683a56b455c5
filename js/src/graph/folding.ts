import type { Item } from "./hierarchy";

/** The most numbered siblings, and the most siblings of any kind, that are drawn side by side. */
const MOST_ALIKE = 8;
const MOST_SIBLINGS = 60;
/** Experts lie side by side, not in a chain, so a few already fill the view. */
const MOST_EXPERTS = 3;
/** Round sizes, so that folds start at blocks 0, 5, 10 and so on. */
const FOLD_SIZES = [5, 25, 100, 500, 2500, 10_000];

/** A module's children, with each chain of reshapes and each long run of numbered siblings put into folds. */
export function foldRuns(siblings: Item[], sources: number[][]): Item[] {
  const feedsOnly = (before: Item, item: Item) =>
    sources[item.vertices[0]!]!.join() === before.vertices.join();
  const chained = runs(siblings, (before, item) => before.minor && item.minor && feedsOnly(before, item));
  const stem = (item: Item) => item.label.replace(/\(\d+\)$|\d+/g, "");
  const alike = runs(chained.map(fold), (before, item) => stem(before) === stem(item));
  const folded = alike.flatMap((run) => (areManyExperts(run) ? [foldExperts(run)] : split(run)));
  return folded.length > MOST_SIBLINGS ? split(folded) : folded;
}

const areManyExperts = (run: Item[]): boolean =>
  run.length > MOST_EXPERTS && run.every((item) => item.tokens !== undefined);

function foldExperts(run: Item[]): Item {
  return { ...fold(split(run)), label: `all ${run.length} experts` };
}

function runs(items: Item[], continues: (before: Item, item: Item) => boolean): Item[][] {
  const found: Item[][] = [];
  items.forEach((item, place) => {
    if (place > 0 && continues(items[place - 1]!, item)) found.at(-1)!.push(item);
    else found.push([item]);
  });
  return found;
}

function split(run: Item[]): Item[] {
  if (run.length <= MOST_ALIKE) return run;
  const size = FOLD_SIZES.find((size) => run.length <= size * MOST_ALIKE) ?? FOLD_SIZES.at(-1)!;
  const starts = Array.from({ length: Math.ceil(run.length / size) }, (_, place) => place * size);
  return starts.map((start) => fold(split(run.slice(start, start + size))));
}

function fold(children: Item[]): Item {
  if (children.length === 1) return children[0]!;
  const end = (item: Item, side: 0 | -1): Item =>
    item.kind === "fold" ? end(item.children.at(side)!, side) : item;
  const [first, last] = [end(children[0]!, 0), end(children.at(-1)!, -1)];
  return {
    kind: "fold",
    name: `${first.name} … ${last.label}`,
    label: `${first.label} … ${last.label}`,
    children,
    vertices: [],
    minor: children.every((child) => child.minor),
  };
}
