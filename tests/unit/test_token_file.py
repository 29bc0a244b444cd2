"""Token files as people type and save them."""

import pytest

from nomad_gpu.config import NomadAccess, parse_config
from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad.settings import read_token

SECRET = "5ec4e700-1111-2222-3333-444444444444"


def token_from(file, data):
    file.write_bytes(data)
    return read_token(NomadAccess(token_file=str(file)), {})


@pytest.mark.parametrize(
    "form",
    ["{}", '"{}"\n', "'{}'", "\u201c{}\u201d", "\ufeff{}\r\n", '\n\n\t" {} " \r\n\r\n', "{}\u200b"],
)
def test_what_surrounds_a_token_is_not_part_of_it(tmp_path, form):
    token = token_from(tmp_path / "token", form.format(SECRET).encode())
    assert token.secret == SECRET
    assert str(token) == f"the token in {tmp_path}/token" and SECRET not in repr(token)


@pytest.mark.parametrize("data", [b"", b"\r\n", b'""\n', b"\xef\xbb\xbf"])
def test_an_empty_file_gives_no_token_which_will_do_without_acls(tmp_path, data):
    token = token_from(tmp_path / "token", data)
    assert (token.secret, str(token)) == ("", f"the empty token file {tmp_path}/token")


@pytest.mark.parametrize(
    "data",
    [
        f"{SECRET}\n{SECRET}\n".encode(),
        f"Secret ID    = {SECRET}\n".encode(),
        f'{{"SecretID": "{SECRET}"}}'.encode(),
        SECRET.encode("utf-16"),
    ],
)
def test_a_file_with_more_than_a_token_is_named_and_not_shown(tmp_path, data):
    with pytest.raises(ConfigError) as caught:
        token_from(tmp_path / "token", data)
    assert f"{tmp_path}/token must hold only the token's Secret ID, in UTF-8" in str(caught.value)
    assert caught.value.fix and SECRET[:8] not in str(caught.value)


def test_a_token_that_is_given_in_place_of_its_file_is_not_shown():
    with pytest.raises(ConfigError, match="token_file: must be an absolute path") as caught:
        parse_config({"nomad": {"token_file": SECRET}})
    assert SECRET[:8] not in str(caught.value)
