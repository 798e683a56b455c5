"""Which layer can take which repair, as far as the traced graph tells."""

import functools

from qwidget.fitting.layers import Unfit, check_bias, matrix_layer
from qwidget.fitting.regions import Regions
from qwidget.recipes.fits import RescaleGroup
from qwidget.sites.layout import Layout, Site
from qwidget.tape.graph import Graph
from qwidget.tape.tape import Port


class RepairRules:
    """It has the graph but not the model, so a plan may ask it."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._graph, self._layout = graph, layout
        self.regions = Regions(graph, layout)

    def obstacle(self, site: Site, choice: str) -> str | None:
        """Why the site cannot take `"rounding"`, `"correct_bias"` or `"rescale"`."""
        try:
            layer = matrix_layer(self._graph, self._layout, site)
            if choice == "correct_bias":
                check_bias(self._graph, layer)
            if choice == "rescale":
                self.group(site)
        except Unfit as unfit:
            return str(unfit)
        return None

    def group(self, site: Site) -> RescaleGroup:
        """Raises `Unfit`."""
        region = self.regions.of(site)
        readers = [layer.site for layer in region.readers]
        touched = dict.fromkeys(each for port in region.divided for each in self._sites_at.get(port, ()))
        if fixed := next((each for each in touched if each.own_grid is not None), None):
            raise Unfit(f"the {fixed.stub} of {fixed.name} has a fixed grid")
        if moved := next((each for each in (*readers, *touched) if each.is_moved), None):
            raise Unfit(f"the tool that quantized the model has already moved factors into {moved.name}")
        return RescaleGroup(tuple(each.id for each in readers), tuple(each.id for each in (*readers, *touched)))

    @functools.cached_property
    def _sites_at(self) -> dict[Port, list[Site]]:
        """The sites that act on each tensor, or whose range covers it."""
        found: dict[Port, list[Site]] = {}
        for site in self._layout.sites:
            for port in [site.port] if site.is_pooled else dict.fromkeys((site.port, *site.observes)):
                found.setdefault(port, []).append(site)
        return found
