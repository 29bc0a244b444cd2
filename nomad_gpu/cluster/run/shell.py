"""The scripts of a shell's job. They need only `sh` and `sleep`.

Nomad opens a shell only beside a task that runs. That task, the keeper, ends by itself unless `run`
keeps signalling it, so the GPU comes free however the terminal has gone.

On a busy node, Nomad's Docker driver can take a shell that has yet to start for one that has exited
with 0. So a shell on a pipe says when it has opened, and one on a terminal never exits with 0.
"""

HEARTBEAT = "SIGUSR1"
PATIENCE = 900  # seconds without a heartbeat, after which the keeper ends
BETWEEN_HEARTBEATS = 120.0

OPENED = "nomad-gpu-shell-opened"  # a line on standard error
ENDED_WELL = 254  # the exit status that stands for 0

_OPEN = "command -v bash >/dev/null && exec bash; exec /bin/sh"
ON_A_PIPE = ("/bin/sh", "-c", f"echo {OPENED} >&2; {_OPEN}")
ON_A_TERMINAL = ("/bin/sh", "-c", f"({_OPEN}) && exit {ENDED_WELL}")


def keeper(patience: int) -> tuple[str, ...]:
    script = (
        'trap "quiet=0" USR1; trap "exit 0" TERM INT; quiet=0; '
        f"while [ $quiet -lt {patience} ]; do quiet=$((quiet + 1)); sleep 1; done"
    )
    return "/bin/sh", "-c", script


KEEPER = keeper(PATIENCE)
