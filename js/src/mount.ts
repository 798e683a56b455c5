/** Draws the controls in the empty views that Jupyter makes; `qwidget/widgets/controls/control.py` says why. */
import { type Model, type View, watch } from "./model";

type Render = (view: View<any>) => () => void;
type Views = Record<string, Promise<{ el: HTMLElement; once(event: string, callback: () => void): void }>>;

interface Control extends Model<{ kind: string; state: string }> {
  /** Jupyter's manager adds each view here as it makes it. A closed model has none. */
  views?: Views;
}

export interface Models {
  get_model(id: string): Promise<any>;
}

/** Calls back with each view that the control has, or will have. No event announces a new one. */
function eachView(control: Control, callback: (view: Awaited<Views[string]>) => void): void {
  if (!control.views) return;
  for (const view of Object.values(control.views)) void view.then(callback);
  control.views = new Proxy(control.views, {
    set(views, id: string, view: Views[string]) {
      void (views[id] = view).then(callback);
      return true;
    },
  });
}

/** `roster` is the id of the model that lists the controls, which are made after the script's own widget. */
export async function mountControls(models: Models, roster: string, renders: Record<string, Render>) {
  const find = (reference: string) => models.get_model(reference.replace("IPY_MODEL_", ""));
  const mounted = new Set<string>();
  const mount = async (id: string) => {
    mounted.add(id);
    const control: Control = await find(id);
    const state: Model<any> = await find(control.get("state"));
    const model: Model<any> = {
      get: (name) => state.get(name),
      on: (event, callback) => state.on(event, callback),
      off: (event, callback) => state.off(event, callback),
      send: (content) => control.send(content),
    };
    eachView(control, (view) => view.once("remove", renders[control.get("kind")]!({ model, el: view.el })));
  };
  const listed: Model<{ controls: string[] }> = await find(roster);
  watch(listed, ["controls"], () => {
    for (const id of listed.get("controls")) if (!mounted.has(id)) void mount(id);
  });
}
