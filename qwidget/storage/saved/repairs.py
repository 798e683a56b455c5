"""What a plan needs of its repairs, to and from its record. The fitted weights are not among it."""

from collections.abc import Sequence

from qwidget.recipes.fits import InputMoments, RescaleGroup
from qwidget.recipes.plan import Plan
from qwidget.sites.layout import SiteId
from qwidget.storage.saved import schema
from qwidget.storage.saved.layout import read_statistics, statistics_record
from qwidget.study.study import Study


def repairs_record(study: Study, plans: Sequence[Plan]) -> schema.Repairs:
    calibration = study.factory.calibration
    reached = dict.fromkeys(pair for plan in plans for pair in plan.rescaled.items())
    rescaled = []
    for site, rescales in reached:
        if found := statistics_record(calibration.under(rescales), site):
            rescaled.append(schema.Rescaled(site.id, rescales, found))  # type: ignore[arg-type]
    moments = calibration.fits.moments or {}
    return schema.Repairs(
        groups=tuple(dict.fromkeys(group for plan in plans for group in plan.groups)),  # type: ignore[misc]
        rescaled=tuple(rescaled),
        inputs=tuple(schema.LayerInput(site.name, *each) for site, each in moments.items()),
    )


def read_repairs(record: schema.Repairs, study: Study) -> None:
    calibration, sites = study.factory.calibration, study.layout.by_id
    for names in record.groups:
        group = RescaleGroup(*(tuple(sites[SiteId(*name)].id for name in each) for each in names))
        calibration.fits.groups |= dict.fromkeys(group.readers, group)
    for each in record.rescaled:
        calibration.under(each.rescales).known[SiteId(*each.site)] = read_statistics(each.statistics)
    moments = {}
    for layer in record.inputs:
        site = sites[SiteId(layer.name, "weight")]
        is_alike = layer.rms is None or layer.rms.shape == layer.peak.shape
        if layer.peak.ndim != 1 or layer.mean.shape[1:] != (site.width,) or not is_alike:
            raise ValueError("a layer's inputs have the wrong shape")
        moments[site.id] = InputMoments(layer.peak, layer.mean, layer.rms, layer.rows)
    calibration.fits.moments = moments or None


def resume_fitting(saved: Study, fresh: Study, *, is_calibration_given: bool) -> None:
    """A fit must be made on the batches that calibrated the saved analysis. Until one is needed, none is asked for."""
    assert saved.fingerprint is not None
    digests, batches = saved.fingerprint.calibration, fresh.calibration_batches
    if digests == ():
        batches.examples, batches.is_evaluation = fresh.simulator.examples, True
    elif not is_calibration_given:
        batches.refusal = "the analysis was resumed without it"
    elif digests is not None and digests != batches.digests():
        batches.refusal = "the analysis was resumed with other batches than those that calibrated it"
