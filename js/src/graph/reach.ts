/** The vertices on a path from one of `starts` to one of `ends`, and the starts themselves. */
export function onPaths(sources: number[][], starts: number[], ends: number[]): Set<number> {
  const readers: number[][] = sources.map(() => []);
  sources.forEach((feeding, vertex) => feeding.forEach((source) => readers[source]!.push(vertex)));
  const upstream = reached(sources, ends);
  return new Set([...starts, ...[...reached(readers, starts)].filter((vertex) => upstream.has(vertex))]);
}

function reached(neighbours: number[][], starts: number[]): Set<number> {
  const found = new Set(starts);
  for (const vertex of found) for (const next of neighbours[vertex]!) found.add(next);
  return found;
}
