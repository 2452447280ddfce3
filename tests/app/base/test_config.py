from pathlib import Path

import pytest

from taillens.base.config import load_config, read_tokens
from taillens.server.sources import split_target
from taillens_data.errors import InputError

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_wins_and_paths_follow_the_file(tmp_path, encoding):
    path = tmp_path / "taillens.toml"
    path.write_text('data_dir = "d"\r\n[server]\r\nport = 1\r\ntoken_file = "t"\r\nhost = "::1"', encoding)
    (tmp_path / "t").write_text("0123456789abcdef\r\n", encoding)
    config = load_config(path, {"server.port": 0, "server.host": None, "sources.gpu": True})
    assert (config.server.port, config.server.host, config.sources.gpu) == (0, "::1", True)
    assert (config.data_dir, read_tokens(config.server)) == (
        str(tmp_path / "d"),
        {"full": "0123456789abcdef"},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[server]\nprot = 1", "unknown key `prot` at `server`"),
        ("[server]\nport = '1'", "got `str` at `server.port`"),
        ("[server]\nport = ", "not valid TOML"),
        ("[limits]\nmax_buffered_mib = 1", "twice max_export_mib"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, text, message):
    path = tmp_path / "taillens.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=f"taillens.toml .*{message}"):
        load_config(path)


@pytest.mark.parametrize("token", ["", "short", "sixteen with a space"])
def test_a_weak_or_empty_token_is_refused_rather_than_ignored(monkeypatch, token):
    monkeypatch.setenv("TAILLENS_TOKEN", token)
    with pytest.raises(InputError, match="16 or more"):
        read_tokens(load_config(None).server)


def test_each_role_has_its_own_token_from_a_file_or_the_environment(tmp_path, monkeypatch):
    (path := tmp_path / "taillens.toml").write_text('[server]\nread_token_file = "r"')
    (tmp_path / "r").write_text("r" * 16 + "\n")
    settings = load_config(path).server
    with pytest.raises(InputError, match="limits nothing while full access needs no token"):
        read_tokens(settings)
    for variable, letter in (("TOKEN", "f"), ("READ_TOKEN", "x"), ("SEND_TOKEN", "s")):
        monkeypatch.setenv(f"TAILLENS_{variable}", letter * 16)
    assert read_tokens(settings) == {"full": "f" * 16, "read": "r" * 16, "send": "s" * 16}
    for letter in "fr":
        monkeypatch.setenv("TAILLENS_SEND_TOKEN", letter * 16)
        with pytest.raises(InputError, match="and TAILLENS_SEND_TOKEN hold the same token"):
            read_tokens(settings)


def test_a_scrape_target_may_name_its_replica():
    assert split_target("vllm/a:1=http://localhost/m?x=1") == ("vllm/a:1", "http://localhost/m?x=1")
    assert split_target("http://localhost/m?x=1") == (None, "http://localhost/m?x=1")


def test_the_shipped_example_is_valid():
    assert load_config(ROOT / "deploy" / "taillens.toml").data_dir == "/var/lib/taillens"


def test_a_file_that_is_not_unicode_is_read_with_a_warning(tmp_path, caplog):
    path = tmp_path / "taillens.toml"
    path.write_text('[sources]\nrun = "Produktion Köln"\n', "cp1252")
    assert load_config(path).sources.run == "Produktion Köln"
    assert "read as cp1252" in caplog.text
