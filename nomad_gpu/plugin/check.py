"""The imports of `python -m nomad_gpu.plugin --check`: all that the plugin and its child load.

A module that is imported late, inside a function, belongs in this list.
"""

import regex  # noqa: F401

import nomad_gpu.daemon.cdi_spec
import nomad_gpu.daemon.controllers.fault_drain
import nomad_gpu.daemon.controllers.history_report
import nomad_gpu.daemon.controllers.node_meta
import nomad_gpu.daemon.controllers.on_demand
import nomad_gpu.daemon.controllers.planner
import nomad_gpu.daemon.controllers.remote_control
import nomad_gpu.daemon.controllers.repair
import nomad_gpu.daemon.metrics
import nomad_gpu.nvidia.child.serving
import nomad_gpu.plugin.device_service
import nomad_gpu.plugin.routes
import nomad_gpu.plugin.server
import nomad_gpu.workflows.cluster.bystanders
import nomad_gpu.workflows.runner  # noqa: F401 (imported only to see that they load)
