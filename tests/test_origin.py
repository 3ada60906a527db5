"""A missing extra gives a command that installs it from where aiograph itself came."""

import json
import sys

import pytest

from aiograph._lazy import import_extra

PIP = "'/my env/python' -m pip install"


@pytest.fixture
def advice(tmp_path, monkeypatch):
    def given(origin, installer="pip"):
        records = tmp_path / "aiograph-0.1.0.dist-info"
        records.mkdir()
        (records / "METADATA").write_text("Name: aiograph\nVersion: 0.1.0\n")
        (records / "INSTALLER").write_text(f"{installer}\n")
        if origin is not None:
            (records / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "executable", "/my env/python")
        with pytest.raises(ModuleNotFoundError, match=r"'draw' extra \(not_installed is missing\)") as caught:
            import_extra("not_installed", "draw")
        return str(caught.value).partition("missing). ")[2]

    return given


def test_from_a_wheel(advice, tmp_path):
    (wheel := tmp_path / "a wheel.whl").touch()
    said = advice({"url": wheel.as_uri(), "archive_info": {}})
    assert said == f"Run: {PIP} 'aiograph[draw] @ {wheel.as_uri()}'"


def test_from_git_it_is_the_same_commit(advice):
    vcs = {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}
    said = advice({"url": "https://example.com/all.git", "vcs_info": vcs, "subdirectory": "lib"})
    assert said == f"Run: {PIP} 'aiograph[draw] @ git+https://example.com/all.git@abc#subdirectory=lib'"


def test_a_local_git_url_names_a_host_for_an_old_pip(advice, tmp_path):
    said = advice({"url": tmp_path.as_uri(), "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    assert said == f"Run: {PIP} 'aiograph[draw] @ git+file://localhost{tmp_path}@abc'"


def test_from_an_editable_checkout(advice, tmp_path):
    said = advice({"url": tmp_path.as_uri(), "dir_info": {"editable": True}})
    assert said == f'Run: cd {tmp_path} && {PIP} -e ".[draw]"'


def test_with_uv(advice, tmp_path):
    said = advice({"url": tmp_path.as_uri(), "dir_info": {}}, "uv")
    assert said == f"Run: uv pip install 'aiograph[draw] @ {tmp_path.as_uri()}' --python '/my env/python'"


@pytest.mark.parametrize("origin", [None, {"url": "file:///deleted/since.whl", "archive_info": {}}])
def test_with_no_origin_it_does_not_send_pip_to_an_index(advice, origin):
    assert advice(origin) == f'In a checkout of aiograph, run: {PIP} ".[draw]"'
