"""HCL 1 as plain values."""

from nomad_gpu.agent import hcl1
from nomad_gpu.agent.hcl1_values import as_mapping


def loads(text):
    """A whole file, read as Nomad reads a plugin's config."""
    return as_mapping(hcl1.parse(text).items)
