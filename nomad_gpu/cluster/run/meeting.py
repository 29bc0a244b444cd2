"""How the parts of a job on several nodes wait for each other, and learn the first one's address.

Each part has a prestart task, which Nomad lists as a service for as long as it runs. A template
gives it that list. Once every part is there, it writes the address to a file, from which the
command gets its variables. It needs only `sh` and `sleep`, and no token or Consul.

The service is that task's alone, so a part of an earlier start is never taken for one of this.
"""

PART_VARIABLES = "NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT"
PORT = "master"  # the label of the port that each part has free
LIST, VARIABLES = "parts", "parts.env"  # in the task's own folder, and in the allocation's
PATIENCE = 1800  # seconds, since another node may have a large image to pull
NOBODY_CAME = 75  # the task's exit status after that
_STAY = 4  # seconds for which a part stays listed, so that the others see the whole list too


def list_template(service: str) -> str:
    """The template of the list, which sets PARTS and FIRST in a shell."""
    return (
        f'PARTS={{{{ len (nomadService "{service}") }}}} '
        f'{{{{ range nomadService "rank-0.{service}" }}}}'
        "FIRST='{{ .Address }}' FIRST_PORT={{ .Port }} {{ end }}\n"
    )


def script(parts: int) -> tuple[str, ...]:
    """The command of the prestart task."""
    steps = (
        'trap "exit 1" TERM INT; waited=0; '
        f'until FIRST= && . "$NOMAD_TASK_DIR/{LIST}" && [ "$PARTS" = {parts} ] && [ "$FIRST" ]; do '
        f"[ $waited -lt {PATIENCE} ] || exit {NOBODY_CAME}; "
        "waited=$((waited + 1)); sleep 1; done; "
        'printf \'MASTER_ADDR=%s\\nMASTER_PORT=%s\\n\' "$FIRST" "$FIRST_PORT" '
        f'>"$NOMAD_ALLOC_DIR/{VARIABLES}" && sleep {_STAY}'
    )
    return "/bin/sh", "-c", steps
