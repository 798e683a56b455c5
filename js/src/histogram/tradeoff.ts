/** A tensor's values, binned: `counts[i]` of them lie between `edges[i]` and `edges[i + 1]`. */
export interface Histogram {
  edges: number[];
  counts: number[];
}

export interface Grid {
  low: number;
  high: number;
  /** How many values the dtype can hold; 0 where they are not evenly spaced, as in a float. */
  levels: number;
  symmetric: boolean;
  /** Set where each channel has a range of its own. The ends then only cap those, so they go no wider than this. */
  widest?: [number, number] | null;
  /** Set for a weight's stored codes. The ends are the outermost of its grids, and the rest is of the widest. */
  fixed?: { lines: number[]; step: number; several: boolean };
}

/** The share of the values between two points, taking each bin as evenly filled. */
export function shareBetween({ edges, counts }: Histogram, low: number, high: number): number {
  let inside = 0;
  let total = 0;
  counts.forEach((count, bin) => {
    const [left, right] = [edges[bin]!, edges[bin + 1]!];
    const overlap = Math.max(0, Math.min(right, high) - Math.max(left, low));
    inside += count * (right > left ? overlap / (right - left) : Number(low <= left && left <= high));
    total += count;
  });
  return total > 0 ? inside / total : 0;
}

export const stepOf = ({ low, high, levels, fixed }: Grid): number =>
  fixed?.step ?? (levels > 1 ? (high - low) / (levels - 1) : 0);

/** The share that a grid would clip: what lies more than half a step outside it. */
export function clippedShare(histogram: Histogram, grid: Grid): number {
  const half = stepOf(grid) / 2;
  return Math.max(0, 1 - shareBetween(histogram, grid.low - half, grid.high + half));
}

/** The grid with one end moved. It keeps zero inside, some width, and its symmetry. */
export function moveEnd(grid: Grid, end: "low" | "high", to: number, leastWidth: number): Grid {
  const furthest = grid.widest ? Math.abs(grid.widest[end === "low" ? 0 : 1]) : Infinity;
  const distance = Math.min(furthest, Math.max(0, end === "low" ? -to : to));
  if (grid.symmetric) {
    const threshold = Math.max(distance, leastWidth / 2);
    return { ...grid, low: -threshold, high: threshold };
  }
  return end === "low"
    ? { ...grid, low: Math.min(-distance, grid.high - leastWidth) }
    : { ...grid, high: Math.max(distance, grid.low + leastWidth) };
}
