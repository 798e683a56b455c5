/** The graph as a control; `qwidget/widgets/controls/graph.py` is its other half. */
import type { Colouring, Results } from "../graph/data";
import { Graph } from "../graph/graph";
import { type View, bytesOf, watch } from "../model";

type Column = "own" | "gain" | "accumulated";

interface State {
  /** These four are JSON. */
  structure: string;
  recipe: string;
  filter: string;
  selected: string;
  metrics: Results["metrics"];
  numbers: Record<Column, { values: DataView; states: DataView }>;
  colouring: Colouring;
  /** The number of the last request that the kernel has dealt with. */
  settled: number;
}

let request = 0;

export function render({ model, el }: View<State>) {
  let asked = 0;
  const ask = (message: object) => {
    asked = request = Math.max(request, model.get("settled")) + 1;
    model.send({ ...message, request });
  };
  const column = (name: Column) => {
    const { values, states } = model.get("numbers")[name];
    return { values: new Float64Array(bytesOf(values)), states: new Uint8Array(bytesOf(states)) };
  };
  let graph: Graph | undefined;
  let structure = "";
  const traits = [
    "structure",
    "recipe",
    "filter",
    "selected",
    "metrics",
    "numbers",
    "colouring",
    "settled",
  ] as const;
  const stop = watch(model, [...traits], () => {
    if (structure !== model.get("structure")) {
      structure = model.get("structure");
      graph?.dispose();
      graph = new Graph(JSON.parse(structure), {
        select: (keys) => ask({ event: "select", keys }),
        flip: (keys, dtype) => ask({ event: "flip", keys, dtype }),
        colour: (colouring) => ask({ event: "colour", colouring }),
      });
      el.replaceChildren(graph.root);
    }
    if (!graph) return;
    // The answer to an earlier click must not take back a later one.
    const isSettled = model.get("settled") >= asked;
    if (isSettled) graph.state.colouring = model.get("colouring");
    graph.show(
      JSON.parse(model.get("recipe")),
      JSON.parse(model.get("filter")),
      {
        metrics: model.get("metrics"),
        own: column("own"),
        gain: column("gain"),
        accumulated: column("accumulated"),
      },
      isSettled ? JSON.parse(model.get("selected")) : undefined,
    );
  });
  return () => {
    stop();
    graph?.dispose();
  };
}
