/**
 * After a page reload, Jupyter's widget manager looks for an output's model every 100 ms for two seconds, and does not
 * look a last time. If that time runs out while the page is busy building the models, the output says "model not found"
 * for good, although the model is there. A dashboard has hundreds of models, so it makes that likely.
 */

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
// Timers fire in order, so after this every search that was under way has ended.
const AFTER_A_POLL_MS = 200;

interface Output {
  data: Record<string, { model_id?: string } | undefined>;
  setData(options: { data: object }): void;
}

interface Cell {
  outputs?: { length: number; get(index: number): Output };
}

/** Only JupyterLab's and Notebook's managers have a `context`. */
export interface Manager {
  context?: { model: { cells: Iterable<Cell> } } | null;
  restoredStatus: boolean;
  restored: { connect(slot: () => void): void };
  has_model(id: string): boolean;
  get_model(id: string): Promise<{ views?: object }>;
}

/** Once the models are restored, renders again each output whose widget exists and has no view. */
export async function mendOutputs(manager: Manager | undefined): Promise<void> {
  if (!manager?.context) return;
  if (!manager.restoredStatus) await new Promise<void>((resolve) => manager.restored.connect(resolve));
  await new Promise((resolve) => setTimeout(resolve, AFTER_A_POLL_MS));
  for (const { outputs } of [...(manager.context?.model.cells ?? [])]) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const output = outputs.get(index);
      const id = output.data[WIDGET_VIEW]?.model_id;
      if (!id || !manager.has_model(id)) continue;
      const { views } = await manager.get_model(id);
      if (views && Object.keys(views).length === 0) output.setData({ data: output.data });
    }
  }
}
