/** Tells the kernel how many views of a dashboard this page shows; see `qwidget/widgets/controls/presence.py`. */
import { element } from "../dom";
import type { View } from "../model";
import { type Manager, mendOutputs } from "../restore";

interface State {
  snapshot_class: string;
}

// Moving a cell removes its view and makes another. The kernel must not drop the dashboard in between.
const GRACE_MS = 3000;
const BUILDING_MS = 30_000;

/**
 * anywidget reports a failure for each script that takes two seconds to load, as ours can while the page builds a
 * dashboard. They still load and work, since their state is in other models, so for that while the report is false.
 */
function excuseSlowScripts(): void {
  const excuse = (event: PromiseRejectionEvent) => {
    if (event.reason?.message === "[anywidget] Failed to initialize model.") event.preventDefault();
  };
  window.addEventListener("unhandledrejection", excuse, { signal: AbortSignal.timeout(BUILDING_MS) });
}

/** Such as Ctrl+S, which is Jupyter's to handle. Those that edit text are not. */
function isCommand({ ctrlKey, metaKey, key }: KeyboardEvent): boolean {
  return (ctrlKey || metaKey) && key.length === 1 && !"acvxyz ".includes(key.toLowerCase());
}

export default () => {
  // Counted here and not in the kernel, which never hears of the views that a page reload takes away.
  let views = 0;
  let goneTimer: ReturnType<typeof setTimeout> | undefined;
  return {
    // This runs as soon as the model exists, with or without a view.
    initialize({ model }: { model: { widget_manager?: Manager } }) {
      excuseSlowScripts();
      void mendOutputs(model.widget_manager);
    },
    render({ model, el }: View<State>) {
      // The notebook keeps a static copy for readers with no kernel. A live view hides it.
      el.append(element("style", "", {}, `.${model.get("snapshot_class")} { display: none; }`));
      const isOurs = (target: EventTarget | null): target is Element =>
        target instanceof Element && Boolean(el.closest(".qw-dashboard")?.contains(target));
      const listening = new AbortController();
      const options = { capture: true, signal: listening.signal };
      // Without this Jupyter takes the arrow keys and Enter, and letters typed on a button edit the notebook.
      const shareKeys = (event: KeyboardEvent) => {
        if (isOurs(event.target))
          event.target.toggleAttribute("data-lm-suppress-shortcuts", !isCommand(event));
      };
      window.addEventListener("keydown", shareKeys, options);
      let aiming = false;
      const noteAim = (target: EventTarget | null) => {
        const now = isOurs(target) && target.closest(".qw-inspector") !== null;
        if (now !== aiming) model.send({ aiming: (aiming = now) });
      };
      window.addEventListener("pointerover", (event) => noteAim(event.target), options);
      window.addEventListener("pointerout", (event) => noteAim(event.relatedTarget), options);
      clearTimeout(goneTimer);
      model.send({ views: ++views });
      return () => {
        listening.abort();
        if (--views > 0) return;
        goneTimer = setTimeout(() => {
          try {
            model.send({ views });
          } catch {
            // The notebook was closed. Its output still holds the dashboard, for when it is opened again.
          }
        }, GRACE_MS);
      };
    },
  };
};
