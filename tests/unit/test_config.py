import re

import pytest

from nomad_gpu.config import Config, parse_config
from nomad_gpu.errors import ConfigError


def test_unset_keys_take_their_defaults():
    assert parse_config({"enabled": None, "nomad": None}) == parse_config({}) == Config()


@pytest.mark.parametrize(
    ("text", "seconds"), [("1m", 60), ("1h2m3.5s", 3723.5), ("500ms", 0.5), ("0", 0), (".5m", 30)]
)
def test_go_durations(text, seconds):
    assert parse_config({"fingerprint_period": text}).fingerprint_period == seconds


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enabled": "yes"}, 'enabled = "yes": must be true or false'),
        ({"fingerprint_period": 60}, "fingerprint_period = 60: must be a duration with a unit"),
        ({"fingerprint_period": "1 minute"}, "must be a duration"),
        ({"ignored_gpu_ids": "GPU-1"}, "must be a list of strings"),
        ({"ignored_gpu_ids": [None]}, "must be a list of strings"),
        ({"state_dir": "state"}, "must be an absolute path"),
        ({"device_id_strategy": "UUID"}, 'must be "uuid" or "index"'),
        ({"nomad": {"address": "localhost:4646"}}, "nomad.address = "),
        ({"nomad": {"address": "http://host:port"}}, "must be a URL"),
        ({"nomad": {"address": "unix://api.sock"}}, "unix:///run/nomad.sock"),
        ({"nomad": {"address": "http://ann:se/cret@host"}}, '= "http://ann:***@host": must be'),
        ({"nomad": {"address": ["http://ann:secret@host"]}}, ':***@host"]: must be'),
        ({"\ud800": 1}, 'unknown key "\\ud800"'),
        ({"nomad": "here"}, "nomad must be a block"),
        ({"nomad": [{}, {}]}, "2 nomad blocks"),
        ({"share": [{}]}, "needs replicas = 2 or memory_unit"),
        ({"share": {"replicas": 2, "memory_unit": "1GiB"}}, "both replicas and memory_unit"),
        ({"share": {"replicas": 2.5}}, "share.replicas = 2.5: must be a whole number"),
        ({"share": {"replicas": 0}}, "from 1 to 256"),
        ({"share": {"replicas": 49, "mps": True}}, "at most 48 clients"),
        ({"share": {"memory_unit": 1024}}, 'such as "1GiB"'),
        ({"share": {"replicas": 2, "match": []}}, "left out for all"),
        ({"health": {"ignore_xids": [48], "fatal_xids": ["48"]}}, "Xid 48 is in health.ignore"),
        ({"health": {"fatal_xids": 48}}, "must be a list of numbers"),
        ({"ignore_gpu_ids": []}, 'did you mean "ignored_gpu_ids"'),
    ],
)
def test_a_bad_value_names_its_key_and_what_is_allowed(given, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse_config(given)


def test_a_printed_config_has_no_password():
    config = parse_config({"nomad": {"address": "https://ann:hunter2@host:4646"}})
    assert "https://ann:***@host:4646" in repr(config)
