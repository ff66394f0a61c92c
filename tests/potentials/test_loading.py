"""Named models, downloads from a loopback server, and files that are damaged or hostile."""

import hashlib
import json
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from support import command

import cellsmith
from cellsmith.potentials.catalogue import MODELS, Download, locate

NAME = "2023-12-10-a_b.model"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Yield the address and checksum of a model on a loopback server. Both caches are empty."""
    (tmp_path / "site").mkdir()
    path = shutil.copy(locate("sevennet-0")[1], tmp_path / "site" / NAME)
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/{NAME}", hashlib.sha256(path.read_bytes()).hexdigest()
        server.shutdown()


def test_a_name_is_downloaded_once(served, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "served", Download(served[0], "MIT", served[1]))
    assert cellsmith.load_model(" Served").describe() == {"model": "served", "model_sha256": served[1]}
    (tmp_path / "site" / NAME).unlink()
    assert locate("served")[1] == tmp_path / "cache/models" / NAME


def test_a_wrong_checksum_is_refused_and_not_kept(served, tmp_path):
    with pytest.raises(cellsmith.InputError, match="checksum"):
        Download(served[0], "MIT", "0" * 64).fetch()
    assert not list((tmp_path / "cache/models").iterdir())


def test_a_failed_download_says_where_to_put_the_file(served, tmp_path):
    (tmp_path / "site" / NAME).unlink()
    with pytest.raises(cellsmith.InputError) as error:
        Download(served[0], "MIT", served[1]).fetch()
    assert served[0] in str(error.value)
    assert str(tmp_path / "cache/models" / NAME) in str(error.value)


def test_the_copy_of_mace_torch_is_reused_if_it_is_whole(served, tmp_path):
    (tmp_path / "xdg/mace").mkdir(parents=True)
    theirs = (tmp_path / "site" / NAME).rename(tmp_path / "xdg/mace/20231210a_bmodel")
    assert Download(served[0], "MIT", served[1]).fetch() == theirs
    theirs.write_bytes(b"cut short")
    with pytest.raises(cellsmith.InputError, match="checksum"):
        Download(served[0], "MIT", served[1]).fetch()


def test_the_list_of_models():
    rows = {row["name"]: row for row in json.loads(command("models", "--json").stdout)["models"]}
    assert rows["sevennet-0"]["cached"].endswith(".pth")
    assert "non-commercial" in rows["mace-omat-0-medium"]["licence"]
    assert "mace-mp-0b3" in command("models").stdout


class Call:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


def test_a_hostile_pickle_has_no_effect(tmp_path):
    mark, path = tmp_path / "mark", tmp_path / "hostile.model"
    payloads = [
        Call(os.mkdir, str(mark)),
        Call(eval, f"open({str(mark)!r}, 'w')"),
        Call(torch.save, 1, str(mark)),  # from a package that models do use
        Call(torch.storage._load_from_bytes, pickle.dumps(Call(os.mkdir, str(mark)))),
    ]
    for payload in payloads:
        for checkpoint in (payload, {"config": payload, "model_state_dict": {}}):
            torch.save(checkpoint, path)
            with pytest.raises(cellsmith.InputError, match="cannot load"):
                cellsmith.load_model(path)
            assert not mark.exists()
    torch.save(payloads[0], path)
    torch.load(path, weights_only=False)
    assert mark.exists()  # so the payload was live


def test_other_files_are_refused_with_the_cause(tmp_path):
    path = tmp_path / "model.pth"
    with pytest.raises(cellsmith.InputError, match="neither a file nor one of: sevennet-0"):
        cellsmith.load_model(path)
    for content in (b"", b"<html>", locate("sevennet-0")[1].read_bytes()[:500_000]):
        path.write_bytes(content)
        with pytest.raises(cellsmith.InputError, match="not a PyTorch archive, or it is cut short"):
            cellsmith.load_model(path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(cellsmith.InputError, match="neither a SevenNet checkpoint nor"):
        cellsmith.load_model(path)
