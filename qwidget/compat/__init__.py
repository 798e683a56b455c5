"""PPQ's and TinyNeuralNetwork's error reports, under the names and arguments that their users know.

>>> qwidget.compat.layerwise_error_analyse(model, loader)
>>> qwidget.compat.layer_error_analysis(prepared_model, images)
"""

from qwidget.compat.ppq import graphwise_error_analyse, layerwise_error_analyse
from qwidget.compat.tinynn import graph_error_analysis, layer_error_analysis

__all__ = ["graph_error_analysis", "graphwise_error_analyse", "layer_error_analysis", "layerwise_error_analyse"]
