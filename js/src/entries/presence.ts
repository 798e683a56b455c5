/** Tells the kernel how many views of a dashboard this page shows; see `qwidget/widgets/controls/presence.py`. */
import { element } from "../dom";
import type { View } from "../model";

interface State {
  snapshot_class: string;
}

// Moving a cell removes its view and makes another. The kernel must not drop the dashboard in between.
const GRACE_MS = 3000;

export default () => {
  // Counted here and not in the kernel, which never hears of the views that a page reload takes away.
  let views = 0;
  let goneTimer: ReturnType<typeof setTimeout> | undefined;
  return {
    render({ model, el }: View<State>) {
      // The notebook keeps a static copy for readers with no kernel. A live view hides it.
      el.append(element("style", "", {}, `.${model.get("snapshot_class")} { display: none; }`));
      // Without this JupyterLab takes the arrow keys, and letters typed on a button edit the notebook.
      const attached = new ResizeObserver(() =>
        el.closest(".qw-dashboard")?.setAttribute("data-lm-suppress-shortcuts", "true"),
      );
      attached.observe(el);
      clearTimeout(goneTimer);
      model.send({ views: ++views });
      return () => {
        attached.disconnect();
        if (--views === 0) goneTimer = setTimeout(() => model.send({ views }), GRACE_MS);
      };
    },
  };
};
