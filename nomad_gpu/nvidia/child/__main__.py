"""The command that a session runs. It takes three descriptors, and then the /dev nodes to hide."""

import sys

from nomad_gpu.nvidia.channel import Channel, Progress
from nomad_gpu.nvidia.child.serving import serve

requests, events, progress = map(int, sys.argv[1:4])
serve(Channel(requests), Channel(events), Progress(progress), nodes_to_hide=sys.argv[4:])
