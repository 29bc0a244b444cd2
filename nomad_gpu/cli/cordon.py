"""The `cordon` and `uncordon` commands."""

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.options import checked_reason, gpus_argument, reason_option
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.records import Cordon
from nomad_gpu.core.selection import ALL, select_known, words_of
from nomad_gpu.model import Device, Gpu
from nomad_gpu.workflows import cordon as workflow
from nomad_gpu.workflows.local_node import LocalNode


@click.command()
@gpus_argument
@reason_option
@pass_context
def cordon(context: Context, gpus: tuple[str, ...], reason: str | None) -> None:
    """Place no new work on a GPU (index, UUID or all). What runs there is left alone.

    \b
    Example:
      nomad-gpu cordon 2 --reason "fan is failing"
    """
    chosen = select_known(context.local.current_gpus(), gpus)
    workflow.cordon(context.local.store, chosen, reason)
    _await_plugin(context.local)
    for gpu in chosen:
        say(f"Cordoned GPU {gpu.index}. The servers will know within about 10 s.")


@click.command()
@gpus_argument
@click.option("--reason", callback=checked_reason, help="Lift only what has exactly this reason.")
@pass_context
def uncordon(context: Context, gpus: tuple[str, ...], reason: str | None) -> None:
    """Put a cordoned or drained GPU (index, UUID or all) back in service.

    Where the plugin has no access to Nomad's API, this also opens shares that wait for the jobs
    from before a change of config, unless --reason is given.

    \b
    Examples:
      nomad-gpu uncordon 2
      nomad-gpu uncordon all --reason "driver upgrade"
    """
    if reason == "":  # as from a variable that is not set, which must not lift everything
        raise click.UsageError("--reason is empty; give the cordon's reason, or leave it out")
    local = context.local
    observed = local.current_gpus()
    chosen = select_known(observed, gpus)
    earlier = local.store.read_intent().cordons
    holders: dict[Device, list[str]] = {}
    if reason:
        lifted = workflow.uncordon_by_reason(local.store, chosen, reason)
    else:
        lifted = workflow.uncordon(local.store, chosen, everything=ALL in words_of(gpus))
        opened, holders = workflow.end_waits_for_holders(local, observed, chosen)
        lifted = dict.fromkeys(opened, "waiting for jobs from before a change") | lifted
    _await_plugin(local)
    left = local.store.read_intent().cordons
    for gpu in chosen:
        _say_outcome(gpu, lifted.get(gpu), left.get(gpu.uuid))
        old = None if gpu.uuid in left else earlier.get(gpu.uuid)
        if old and old.reset and old.reset.layout:
            warn(
                f"the reset of GPU {gpu.index} was unfinished. If its instances are missing, run "
                f"`nomad-gpu mig apply --gpu {gpu.index} --layout {describe(old.reset.layout)}`"
            )
        for fault in observed.health.of(gpu):
            warn(f"GPU {gpu.index} has a fault on record: {fault}. See `nomad-gpu health`")
    if reason and not lifted:
        warn(f'nothing has exactly the reason "{reason}", so nothing was lifted')
    for device, names in holders.items():
        warn(f"GPU {device.selector} still waits for {', '.join(names)} to end")
    for stop in local.store.stops.unconfirmed():
        warn(f"Nomad has not answered an earlier stop of {stop.subject}, which may yet take effect")


def _say_outcome(gpu: Gpu, lifted: str | None, left: Cordon | None) -> None:
    if left and lifted:
        say(f"GPU {gpu.index} stays cordoned ({left.why}). Lifted: {lifted}")
    elif left:
        say(f"GPU {gpu.index} stays cordoned ({left.why}).")
    elif lifted:
        say(f"Uncordoned GPU {gpu.index}. Lifted: {lifted}")
    else:
        say(f"GPU {gpu.index} was not cordoned.")


def _await_plugin(local: LocalNode) -> None:
    if not local.await_plugin():
        warn(
            f"no plugin is running with state_dir {local.store.folder}; this is stored, "
            "and applies once one starts"
        )
