/**
 * Dagre lays out each open group by itself, innermost first, and the group is then one node of the next. With its own
 * clusters, a wide module would pull apart all that follows it. The flow is downwards, since a node is much wider
 * than it is high, and three times as many fit on a screen that way.
 */
import { type EdgeLabel, Graph, type GraphLabel, type NodeLabel, type Point, layout } from "@dagrejs/dagre";
import { type Item, groupsAround } from "./hierarchy";
import type { Link, Scene } from "./scene";

export interface Box {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Placement {
  whole: Box;
  boxes: Map<Item, Box>;
  routes: Map<Link, Point[]>;
}

// No size depends on a result, so results never move anything.
const NODE = { width: 216, height: 40 };
const OUTPUT = { width: 216, height: 26 };
const MINOR = { width: 150, height: 18 };
const RANK_GAP = 24;
const PADDING = { side: 9, title: 22, belowNode: 18, belowFrame: 7 };
/** Two nodes of no size, at which links enter and leave a group. */
const [TOP, BOTTOM] = ["top", "bottom"];

/** The part of a link that lies directly in one group, between two of its children or one and its border. */
interface Leg {
  group: Item;
  from: string;
  to: string;
}

type Level = Graph<GraphLabel, NodeLabel, EdgeLabel>;

export function place(root: Item, { items, links }: Scene, open: ReadonlySet<Item>): Placement {
  const ids = new Map(items.map((item, place) => [item, `n${place}`]));
  const groups = [root, ...items.filter((item) => open.has(item))];
  const levels = new Map<Item, Level>(groups.map((group) => [group, new Graph()]));
  const legs = new Map(links.map((link) => [link, legsOf(link, ids)]));

  // Each group's frame, in the coordinates of its own level.
  const frames = new Map<Item, Box>();
  const allLegs = [...legs.values()].flat();
  for (const group of groups.toReversed()) {
    const level = levels.get(group)!;
    level.setGraph({ ranksep: RANK_GAP, nodesep: 14, edgesep: 10 });
    for (const child of group.children) {
      const { width, height } =
        frames.get(child) ?? (child.minor ? MINOR : child.kind === "output" ? OUTPUT : NODE);
      level.setNode(ids.get(child)!, { width, height });
    }
    for (const { from, to } of allLegs.filter((leg) => leg.group === group)) {
      for (const end of [from, to]) if (!level.hasNode(end)) level.setNode(end, { width: 0, height: 0 });
      level.setEdge(from, to, {});
    }
    layout(level, { useDynamic: false });
    frames.set(
      group,
      frameOf(level, new Map(group.children.map((child) => [ids.get(child)!, open.has(child)]))),
    );
  }

  const whole = { ...frames.get(root)!, x: 0, y: 0 };
  const boxes = new Map<Item, Box>();
  const moved = <T extends Point>(point: T, group: Item): T => {
    const [corner, frame] = [boxes.get(group) ?? whole, frames.get(group)!];
    return { ...point, x: point.x - frame.x + corner.x, y: point.y - frame.y + corner.y };
  };
  for (const item of items)
    boxes.set(item, moved(boxOf(levels.get(item.parent!)!, ids.get(item)!), item.parent!));

  const routes = new Map<Link, Point[]>();
  for (const [link, its] of legs) {
    const stops = its.flatMap(({ group, from, to }): Stop[] => {
      const { y, height } = boxes.get(group) ?? whole;
      const bends = bendsOf(levels.get(group)!, from, to).map((point) => moved(point, group));
      return from === TOP
        ? [{ y, enters: true }, ...bends]
        : to === BOTTOM
          ? [...bends, { y: y + height }]
          : bends;
    });
    routes.set(link, route(boxes.get(link.from)!, stops, boxes.get(link.to)!));
  }
  return { whole, boxes, routes };
}

/** Out of the source's groups, across the one that holds both ends, and into the reader's. */
function legsOf(link: Link, ids: Map<Item, string>): Leg[] {
  const [up, down] = [link.from, link.to].map((end) => [...groupsAround(end), end]) as [Item[], Item[]];
  const shared = up.findIndex((item, depth) => item !== down[depth]);
  const id = (item: Item) => ids.get(item)!;
  return [
    ...up
      .slice(shared + 1)
      .map((item) => ({ group: item.parent!, from: id(item), to: BOTTOM }))
      .reverse(),
    { group: up[shared]!.parent!, from: id(up[shared]!), to: id(down[shared]!) },
    ...down.slice(shared + 1).map((item) => ({ group: item.parent!, from: TOP, to: id(item) })),
  ];
}

function boxOf(level: Level, id: string): Box {
  const { x = 0, y = 0, width, height } = level.node(id);
  return { x: x - width / 2, y: y - height / 2, width, height };
}

/** Dagre gives one point in the middle of each rank. The edge is held there for the rank's whole height. */
function bendsOf(level: Level, from: string, to: string): Point[] {
  const nodes = level.nodes().map((id) => level.node(id));
  const down = Math.sign(level.node(to).y! - level.node(from).y!);
  const halfRank = (y: number) =>
    Math.max(0, ...nodes.filter((node) => node.y === y).map((node) => node.height / 2));
  const points = level.edge(from, to).points!.slice(1, -1);
  const beside = (id: string, next: Point, side: number) => {
    const { y = 0, height } = level.node(id);
    const isShort = height / 2 + RANK_GAP < halfRank(y);
    return isShort ? [{ x: within(boxOf(level, id), next.x), y: y + side * halfRank(y) }] : [];
  };
  const passing = ({ x, y }: Point) =>
    halfRank(y) ? [-down, down].map((side) => ({ x, y: y + side * halfRank(y) })) : [];
  return [
    ...beside(from, points[0]!, down),
    ...points.flatMap(passing),
    ...beside(to, points.at(-1)!, -down),
  ];
}

/** The nearest place on a node's edge that is clear of its corners. */
function within({ x, width }: Box, wanted: number): number {
  return Math.max(x + 24, Math.min(x + width - 24, wanted));
}

function frameOf(level: Level, children: Map<string, boolean>): Box {
  const corners = [...children].flatMap(([id, isOpen]) => {
    const { x, y, width, height } = boxOf(level, id);
    return [
      { x, y: y - PADDING.title },
      { x: x + width, y: y + height + (isOpen ? PADDING.belowFrame : PADDING.belowNode) },
    ];
  });
  const points = [...corners, ...level.edges().flatMap(({ v, w }) => bendsOf(level, v, w))];
  const [xs, ys] = [points.map(({ x }) => x), points.map(({ y }) => y)];
  const [x, y] = [Math.min(...xs) - PADDING.side, Math.min(...ys)];
  return { x, y, width: Math.max(...xs) + PADDING.side - x, height: Math.max(...ys) - y };
}

/** A bend, or a group's border, which a link crosses upright. */
type Stop = { x?: number; y: number; enters?: boolean };

/** Runs as straight as the two nodes allow. A module that is called twice has links that go upwards. */
function route(from: Box, stops: Stop[], to: Box): Point[] {
  const bends = stops.flatMap(({ x }) => x ?? []);
  const narrower = from.width < to.width ? from : to;
  const first = within(from, bends[0] ?? within(to, narrower.x + narrower.width / 2));
  const last = within(to, bends.at(-1) ?? first);
  const points = stops.map(({ x, y, enters }, place) => {
    const inwards = enters ? stops.slice(place) : stops.slice(0, place).reverse();
    return { x: x ?? inwards.find((stop) => stop.x !== undefined)?.x ?? (enters ? last : first), y };
  });
  const side = ({ y, height }: Box, towards: number) => (towards > y ? y + height : y);
  return [
    { x: first, y: side(from, points[0]?.y ?? to.y) },
    ...points,
    { x: last, y: side(to, points.at(-1)?.y ?? from.y) },
  ];
}
