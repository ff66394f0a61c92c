"""Named models, downloads from a loopback server, and files that are damaged or hostile."""

import hashlib
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import command
from support.make_sevennet import newer_sevennet, random_sevennet

import cellsmith
from cellsmith.potentials import downloads
from cellsmith.potentials.catalogue import ALIASES, MODELS, holds_dispersion, locate
from cellsmith.potentials.downloads import Hosted, MaceFile

NAME = "2023-12-10-a_b.model"
RADON = 86


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Yield the address and checksum of a model on a loopback server. All caches are empty."""
    (tmp_path / "site").mkdir()
    path = shutil.copy(locate("sevennet-0")[1], tmp_path / "site" / NAME)
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/{NAME}", hashlib.sha256(path.read_bytes()).hexdigest()
        server.shutdown()


def test_a_name_is_downloaded_once(served, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "served", Hosted(served[0], "MIT", served[1]))
    assert cellsmith.load_model(" Served").describe() == {"model": "served", "model_sha256": served[1]}
    (tmp_path / "site" / NAME).unlink()
    assert locate("served")[1] == tmp_path / "cache/models" / NAME


def test_a_wrong_checksum_is_refused_and_not_kept(served, tmp_path):
    with pytest.raises(cellsmith.InputError, match="checksum"):
        Hosted(served[0], "MIT", "0" * 64).fetch()
    assert not list((tmp_path / "cache/models").iterdir())


def test_a_failed_download_says_where_to_put_the_file(served, tmp_path):
    (tmp_path / "site" / NAME).unlink()
    with pytest.raises(cellsmith.InputError) as error:
        Hosted(served[0], "MIT", served[1]).fetch()
    assert f"{served[0]}: the server answered with status 404" in str(error.value)
    assert str(tmp_path / "cache/models" / NAME) in str(error.value)


def test_the_copy_of_mace_torch_is_reused_if_it_is_whole(served, tmp_path):
    (tmp_path / "xdg/mace").mkdir(parents=True)
    theirs = (tmp_path / "site" / NAME).rename(tmp_path / "xdg/mace/20231210a_bmodel")
    assert MaceFile(served[0], "MIT", served[1]).fetch() == theirs
    theirs.write_bytes(b"cut short")
    with pytest.raises(cellsmith.InputError, match="checksum"):
        MaceFile(served[0], "MIT", served[1]).fetch()


@pytest.mark.parametrize(
    ("name", "folder"), [("nequix-oam-1", "nequix/models"), ("sevennet-omni", "sevennet/SevenNet_omni")]
)
def test_the_copies_of_nequix_and_sevenn_are_reused(served, tmp_path, name, folder):
    (tmp_path / "home/.cache" / folder).mkdir(parents=True)
    theirs = (tmp_path / "site" / NAME).rename(tmp_path / "home/.cache" / folder / NAME)
    assert replace(MODELS[name], url=served[0], sha256=served[1]).fetch() == theirs


@pytest.fixture
def without_sevenn(served, monkeypatch):
    """The default model keeps its checksum, but its address is the loopback server's."""
    monkeypatch.setattr(downloads, "find_spec", lambda _: None)
    monkeypatch.setitem(MODELS, "sevennet-0", replace(MODELS["sevennet-0"], url=served[0]))


def test_without_sevenn_the_default_model_is_downloaded(model, without_sevenn, tmp_path):
    assert cellsmith.load_model().describe() == model.describe()
    assert locate("7net-0")[1] == tmp_path / "cache/models" / NAME


def test_without_sevenn_a_changed_default_model_is_refused(without_sevenn, tmp_path):
    shutil.copy(random_sevennet(tmp_path / "other.pth"), tmp_path / "site" / NAME)
    with pytest.raises(cellsmith.InputError, match="did not arrive with the published checksum"):
        cellsmith.load_model()


def test_offline_the_error_gives_both_ways_to_the_default_model(without_sevenn, tmp_path, monkeypatch):
    with socket.socket() as silent:  # it is bound, and does not listen
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/{NAME}"
        monkeypatch.setitem(MODELS, "sevennet-0", replace(MODELS["sevennet-0"], url=url))
        with pytest.raises(cellsmith.InputError, match=r"the connection failed.*pip install sevenn") as error:
            cellsmith.load_model()
    assert url in str(error.value)
    saved = Path(re.search("save it as (.*), or", str(error.value))[1])
    shutil.copy(tmp_path / "site" / NAME, saved)
    assert locate("sevennet-0")[1] == saved


def test_the_list_of_models():
    rows = {row["name"]: row for row in json.loads(command("models", "--json").stdout)["models"]}
    assert rows["sevennet-0"]["cached"].endswith(".pth")
    assert "non-commercial" in rows["mace-omat-0-medium"]["licence"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "cellsmith", "models"], capture_output=True, text=True
    )
    assert "mace-mp-0b3" in done.stdout
    assert "catalogue" in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_every_download_has_its_own_checksum():
    sums = [model.sha256 for model in MODELS.values()]
    assert all(re.fullmatch("[0-9a-f]{64}", checksum) for checksum in sums)
    assert len(set(sums)) == len(sums) > 0
    assert set(ALIASES.values()) <= MODELS.keys()


@pytest.mark.parametrize("name", ["7net-0", "SevenNet-0_11July2024", "7net-l3i5", "7net-MF-0"])
def test_the_makers_names_lead_to_the_makers_files(name):
    from sevenn.util import pretrained_name_to_path

    ours, path = locate(name)
    assert path.samefile(pretrained_name_to_path(name))
    assert hashlib.sha256(path.read_bytes()).hexdigest() == MODELS[ours].sha256


@pytest.mark.parametrize("name", ["sevennet-mf-ompa", "sevennet-omat", "sevennet-omni"])
def test_the_newer_sevennets_are_where_sevenn_says(name):
    from sevenn._const import CHECKPOINT_DOWNLOAD_LINKS

    assert CHECKPOINT_DOWNLOAD_LINKS[str(MODELS[name].makers_copies()[0])] == MODELS[name].url


def test_dispersion_is_known_by_checksum_and_head():
    assert holds_dispersion(MODELS["mace-off23-small"].sha256, None)
    assert holds_dispersion(MODELS["sevennet-omni"].sha256, "odac23")
    assert not holds_dispersion(MODELS["sevennet-omni"].sha256, "mpa")
    assert not holds_dispersion(MODELS["sevennet-0"].sha256, None)


def test_a_published_file_refuses_an_element_that_it_was_not_trained_on(tmp_path, monkeypatch):
    path = newer_sevennet(tmp_path / "ompa.pth", "sevennet-mf-ompa", narrowing=32)
    assert RADON in cellsmith.load_model(path, head="mpa").numbers
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(MODELS, "sevennet-mf-ompa", replace(MODELS["sevennet-mf-ompa"], sha256=sha256))
    with pytest.raises(cellsmith.InputError, match="lacks the element Rn"):
        cellsmith.load_model(path, head="mpa").admit(np.array([RADON]))


def test_mace_mh_1_is_refused_before_any_download():
    with pytest.raises(cellsmith.InputError, match=r"does not support MACE-MH-1.*mace-mh-0"):
        cellsmith.load_model("MACE-MH-1")


def test_a_file_goes_before_a_makers_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "7net-0").touch()
    assert locate("7net-0")[1].samefile(tmp_path / "7net-0")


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


def test_a_path_in_the_home_of_nobody_is_refused():
    with pytest.raises(cellsmith.InputError, match="~nobodyx/a is neither a file"):
        cellsmith.load_model("~nobodyx/a")


def test_other_files_are_refused_with_the_cause(tmp_path):
    path = tmp_path / "model.pth"
    with pytest.raises(cellsmith.InputError, match="neither a file nor one of: sevennet-0"):
        cellsmith.load_model(path)
    for content in (b"", b"<html>", locate("sevennet-0")[1].read_bytes()[:500_000]):
        path.write_bytes(content)
        with pytest.raises(cellsmith.InputError, match="no model's file, or it is cut short"):
            cellsmith.load_model(path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(cellsmith.InputError, match="neither a SevenNet checkpoint nor"):
        cellsmith.load_model(path)


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("run_stagetwo_compiled.model", "run_stagetwo.model"),
        ("run.model-lammps.pt", "run.model"),
        ("deployed_serial.pt", "checkpoint_best.pth"),
    ],
)
def test_an_export_names_the_file_to_give(tmp_path, name, instead):
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path / name)
    with pytest.raises(cellsmith.InputError, match=f"TorchScript; give .*{instead}, which"):
        cellsmith.load_model(tmp_path / name)


def test_a_missing_weight_is_named(tmp_path):
    checkpoint = torch.load(random_sevennet(tmp_path / "own.pth"), weights_only=False)
    del checkpoint["model_state_dict"]["1_self_interaction_2.linear.weight"]
    torch.save(checkpoint, tmp_path / "own.pth")
    with pytest.raises(cellsmith.InputError, match=r"lacks the entry 1_self_interaction_2\.linear\.weight$"):
        cellsmith.load_model(tmp_path / "own.pth")


def refusals(path, damage, attempts):
    """The messages for a file that `damage` writes again and again. Some damage changes nothing."""
    messages = []
    for _ in range(attempts):
        damage()
        try:
            cellsmith.load_model(path)
        except cellsmith.InputError as error:
            messages.append(str(error).removeprefix(f"cannot load {path}"))
    assert not [text for text in messages if re.search("Error|object|codec|CRC|NoneType", text)]
    return messages


def test_damaged_bytes_are_refused_in_plain_words(tmp_path):
    path = random_sevennet(tmp_path / "own.pth", num_convolution_layer=1)
    whole = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)

    def damage():
        damaged = whole.copy()
        damaged[rng.integers(-2000, len(whole), size=4)] ^= 255  # the directory is at the end
        damaged.tofile(path)

    assert len(refusals(path, damage, 100)) > 80


def test_entries_of_the_wrong_kind_are_refused_in_plain_words(tmp_path):
    path = random_sevennet(tmp_path / "own.pth", num_convolution_layer=1)
    whole = torch.load(path, weights_only=False)
    rng = np.random.default_rng(0)
    wrong = [None, "text", 0, -1, [], {}, torch.ones(2, 3)]

    def damage():
        damaged = {part: dict(entries) for part, entries in whole.items()}
        for entries in damaged.values():
            entries[rng.choice(list(entries))] = wrong[rng.integers(len(wrong))]
        torch.save(damaged, path)

    assert len(refusals(path, damage, 100)) > 30
