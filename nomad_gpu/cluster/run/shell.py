"""The two scripts of a shell's job. They need only `sh` and `sleep`.

Nomad opens a shell only beside a task that runs. That task, the keeper, ends by itself unless `run`
keeps signalling it, so the GPU comes free however the terminal has gone.
"""

HEARTBEAT = "SIGUSR1"
PATIENCE = 900  # seconds without a heartbeat, after which the keeper ends
BETWEEN_HEARTBEATS = 120.0

SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh")


def keeper(patience: int) -> tuple[str, ...]:
    script = (
        'trap "quiet=0" USR1; trap "exit 0" TERM INT; quiet=0; '
        f"while [ $quiet -lt {patience} ]; do quiet=$((quiet + 1)); sleep 1; done"
    )
    return "/bin/sh", "-c", script


KEEPER = keeper(PATIENCE)
