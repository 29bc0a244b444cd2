"""Brings the records that earlier releases stored into today's form, as they are read.

Two gaps can be filled only once the GPUs have been read, and stay None until then:
`Intent.meta_results` and `OnDemand.made`.
"""

import time
from dataclasses import replace

from nomad_gpu.core.mig.old_names import with_old_names
from nomad_gpu.core.records import Intent, Observed


def upgraded_intent(intent: Intent) -> Intent:
    """The intent, with a reason for each drain. Release 0.1.0 kept only the cordon's."""
    cordons = dict(intent.cordons)
    for uuid, cordon in cordons.items():
        if (cordon.drain or (cordon.released and not cordon.reset)) and not cordon.drained_for:
            cordons[uuid] = replace(cordon, drained_for=(cordon.reason,))
    return replace(intent, cordons=cordons)


def upgraded_observed(observed: Observed) -> Observed:
    """The record, with a wait on each instance that 0.2.0 gave out without its name's suffix."""
    given_out = [
        device
        for device in observed.devices
        if device.mig and observed.names.get(device.uuid) == device.mig.name
    ]
    return with_old_names(observed, given_out, time.time())
