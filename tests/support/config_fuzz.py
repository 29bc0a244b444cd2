"""Damages agent config files at random, and gets our verdict on each, and Nomad's."""

import random
import re
import subprocess

from nomad_gpu.agent.config_file import KNOWN_KEYS, read_file
from nomad_gpu.errors import ConfigError

# They have only settings that we read, since Nomad alone knows the types of the others.
SAMPLES = [
    'data_dir = "/srv/nomad" # the big disk\nregion = "eu"\nports { http = 0x1226 }\n',
    'client {\n  enabled = true,\n  state_dir = "/srv/\\u00e9tat"\n}\nacl = { enabled = "1" }\n',
    'client { meta { rack.row = 1.5e3 "a b" = "${x("y")}\\t" /* why */ c = -07 } }\n',
    "client {\n meta {\n  a = <<EOT\n{ x\nEOT\n  b = <<-E\n   y\n  E\n }\n}\n",
    "tls { http = true }\nclient { enabled = true }\nClient { enabled = false }\nserver {}\n",
    'plugin "nomad-gpu" {\n config {\n  ids = ["a", 2, [true], { b = .5 }]\n }\n}\n',
    'plugin p { args = ["-v"] config { share { n = 2 } share { n = 3 } a "b" { c = false } } }\n',
    "plugin { p { config = { a = 1 a = 2 b = [1] b = [2] } } }\n",
    '{"data_dir": "/srv/nomad", "ports": {"http": 4646}, "tls": [{"http": true}]}\n',
    '{"client": {"enabled": true, "meta": {"a": "\\u00e9\\n", "b": -1.5e3, "c": null}}}\n',
    '{"plugin": {"p": {"config": {"on": false, "ids": ["a", 2], "share": [{"n": 2}, {}]}}}}\n',
    '{"plugin": [{"p": [{"args": ["-v"], "config": [{"nomad": {"a": "b"}}]}]}]}\n',
    '{"plugin": {"p": {"config": {"nomad": {"a": "b"}}}}, "client": {"options": {"a": "1"}}}\n',
]
PIECES = [
    *"{}[]=,:.\"\\#/*$-+_<e0189xE \t\r\n\0;'",
    *["\r\n", "//", "/*", "*/", "${", "<<E\n", "<<-E\n", "\nE\n", "{}", "[]", '""', '"a"'],
    *["true", "false", "null", "TRUE", "0x", "0X1f", "08", "1e", "1e999", "9" * 20, "1_0", "0b1"],
    *["\\u", "\\ud83d", "\\ude80", "\\U0001F680", "\\U00110000", "\\xff", "\\101", "\\400", "\\/"],
    *["é", "٣", "²", "🚀", "\u00a0", "\u2028", "\ufeff", "\ufffd", "\ue123", "\x1b", "\f", "\x1c"],
    "\udce9",  # written as one byte, which is not UTF-8
]
_WORDS = re.compile(r'"[^"\n]*"|[\w.]+|\s+|.', re.DOTALL)


def damaged(chance, samples=SAMPLES):
    """One sample or two, after up to three edits, each of a few characters or a few words."""
    text = chance.choice(samples)
    if chance.random() < 0.1:
        text += chance.choice(samples)
    for _ in range(chance.choice([1, 1, 2, 3])):
        parts = chance.choice([list, _WORDS.findall])(text)
        at = chance.randrange(len(parts) + 1)
        words = _WORDS.findall(chance.choice([text, chance.choice(samples)]))
        start = chance.randrange(len(words) + 1)
        copied = words[start : start + chance.randint(1, 9)]
        piece = [chance.choice(PIECES)]
        parts[at : at + chance.choice([0, 0, 1, 1, 2, 5])] = chance.choice(
            [piece, piece, copied, []]
        )
        text = "".join(parts)
    return text.encode(errors="surrogateescape")


def nomads_errors(nomad, files):
    """Why Nomad cannot load each file, or "". One run serves for all, unless one crashes it."""
    said = subprocess.run([nomad, "config", "validate", *files], capture_output=True).stderr
    said = said.decode(errors="replace")
    if "\ngoroutine " not in said:
        parts = re.split(r"\* Error loading configuration from (\S+): ", said)
        errors = dict(zip(parts[1::2], parts[2::2], strict=True))
        return [errors.get(str(file), "").rstrip("\n\t") for file in files]
    if len(files) == 1:
        return [said.splitlines()[0]]
    half = len(files) // 2
    return nomads_errors(nomad, files[:half]) + nomads_errors(nomad, files[half:])


def our_error(file):
    try:
        return "; ".join(map(str, read_file(file).refusals))
    except ConfigError as error:
        return str(error)


def _has_unknown_key(error):
    match = re.search(r": (?:(\S+) )?unexpected keys ?(.*)", error, re.DOTALL)
    if match is None:
        return False
    within = [match[1]] if match[1] else []
    return any((*within, key.casefold()) not in KNOWN_KEYS for key in match[2].split(", "))


def verdicts(nomad, folder, seed, count):
    """Each damaged file's contents, with Nomad's error and ours.

    Those in which Nomad finds only an unknown key are left out, since we do not check the names.
    """
    chance = random.Random(seed)
    files = [folder / f"{number}.hcl" for number in range(count)]
    for file in files:
        file.write_bytes(damaged(chance))
    for start in range(0, count, 500):
        batch = files[start : start + 500]
        for file, theirs in zip(batch, nomads_errors(nomad, batch), strict=True):
            ours = our_error(file)
            if ours or not _has_unknown_key(theirs):
                yield file.read_bytes(), theirs, ours
