/** A dashboard's one script; `qwidget/widgets/controls/presence.py` is the anywidget that brings it. */
import { render as graph } from "../controls/graph";
import { render as histogram } from "../controls/histogram";
import { render as markup } from "../controls/markup";
import { presence } from "../controls/presence";
import { render as privateMarkup } from "../controls/private";
import { render as table } from "../controls/table";
import type { Model } from "../model";
import { type Models, mountControls } from "../mount";
import { type Manager, mendOutputs } from "../restore";

export default () => ({
  // This runs as soon as the model exists, with or without a view.
  initialize({ model }: { model: Model<{ roster: string }> & { widget_manager: Manager & Models } }) {
    void mountControls(model.widget_manager, model.get("roster"), {
      graph,
      histogram,
      markup,
      private: privateMarkup,
      table,
    });
    void mendOutputs(model.widget_manager);
  },
  render: presence(),
});
