import json
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import constants, errors
from safetensors.numpy import save, save_file

from castiron.checkpoints import has_weights, locate, read_json, read_tensors, weights_at_hand
from castiron.errors import CastironError

INDEX = "model.safetensors.index.json"
COMMIT = "c0ffee" + "0" * 34
ONES = np.ones(4, np.float32)
SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


def index_of(**shards):
    return json.dumps({"weight_map": shards}).encode()


@pytest.mark.parametrize("content", [None, b'{"a": ', b"[1]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_bad_json_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CastironError, match=r"config\.json"):
        read_json(tmp_path / "config.json")


@pytest.mark.parametrize(("dtype", "held_as"), [("f4", "f4"), ("f2", "f2"), (ml_dtypes.bfloat16, "u2")])
def test_tensors_map_to_what_was_saved(tmp_path, dtype, held_as):
    shapes = {"matrix": (70, 33), "past_a_page": (5,), "scalar": (), "empty": (0, 3)}
    saved = {name: np.asarray(np.random.default_rng(0).normal(size=shape), dtype) for name, shape in shapes.items()}
    save_file(saved, tmp_path / "model.safetensors", metadata={"format": "pt"})
    tensors = read_tensors(tmp_path)
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    for name, tensor in tensors.items():
        array = tensor.map()
        assert (array.dtype, array.shape, array.flags.writeable) == (held_as, shapes[name], False)
        assert array.tobytes() == saved[name].tobytes()


def test_a_mapping_lives_as_long_as_its_arrays(tmp_path):
    save_file({"a": ONES}, tmp_path / "model.safetensors")
    row = read_tensors(tmp_path)["a"].map()[1:]
    pages = weakref.ref(row.base.base.obj)
    assert row.sum() == 3
    del row
    assert pages() is None


def test_other_types_are_listed_but_not_mapped(tmp_path):
    save_file({"steps": np.arange(3)}, tmp_path / "model.safetensors")
    with pytest.raises(CastironError, match=r"steps.*I64"):
        read_tensors(tmp_path)["steps"].map()


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_cut_file_is_named(tmp_path, length):
    (tmp_path / "model.safetensors").write_bytes(save({"a": ONES})[:length])
    with pytest.raises(CastironError, match=r"model\.safetensors is cut"):
        read_tensors(tmp_path)


def test_the_index_decides_unless_there_is_a_single_file(tmp_path):
    assert not has_weights(tmp_path)
    save_file({"a": ONES, "b": ONES}, tmp_path / "1.safetensors")
    save_file({"a": 2 * ONES, "b": 2 * ONES}, tmp_path / "2.safetensors")
    save_file({"stray": ONES}, tmp_path / "3.safetensors")
    (tmp_path / INDEX).write_bytes(index_of(a="1.safetensors", b="2.safetensors"))
    assert {name: tensor.map()[0] for name, tensor in read_tensors(tmp_path).items()} == {"a": 1, "b": 2}
    save_file({"single": ONES}, tmp_path / "model.safetensors")
    assert list(read_tensors(tmp_path)) == ["single"]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"a": "2.safetensors"}, r"2\.safetensors.*missing"),
        ({"b": "1.safetensors"}, "lacks tensor b"),
        ({"a": "../1.safetensors"}, "outside"),
        ({"a": "/1.safetensors"}, "outside"),
        ({}, "weight_map"),
    ],
)
def test_a_bad_index_is_explained(tmp_path, shards, message):
    save_file({"a": ONES}, tmp_path / "1.safetensors")
    (tmp_path / INDEX).write_bytes(index_of(**shards))
    with pytest.raises(CastironError, match=message):
        read_tensors(tmp_path)


class FakeHub:
    """One sharded repository, served into a real cache layout."""

    def __init__(self, cache):
        self.repository = cache / "models--owner--name"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.files = dict.fromkeys([*SMALL_FILES, "1.safetensors", "2.safetensors"], b"{}")
        self.files |= {INDEX: index_of(a="1.safetensors", b="2.safetensors")}
        self.files |= dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"], b"")
        self.failure = None
        self.requests = 0
        self.revisions = {}

    def model_info(self, repo_id, timeout):
        self.requests += 1
        if self.failure:
            raise self.failure
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in self.files])

    def hf_hub_download(self, repo_id, name, revision=None):
        self.revisions[name] = revision
        self.put(self.repository / "refs" / "main", COMMIT.encode())
        self.put(self.snapshot / name, self.files[name])
        return str(self.snapshot / name)

    def put(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def cache(self, names):
        for name in names:
            self.hf_hub_download("owner/name", name)

    def cached(self):
        return set(os.listdir(self.snapshot))


WHOLE = SMALL_FILES | {INDEX, "1.safetensors", "2.safetensors"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    assert locate("owner/name", weights=False) == locate("owner/name", weights=False) == hub.snapshot
    assert (hub.cached(), hub.requests) == (SMALL_FILES, 1)
    assert locate("owner/name") == locate("owner/name") == hub.snapshot
    assert (hub.cached(), hub.requests) == (WHOLE, 2)


@pytest.mark.parametrize("missing", sorted(WHOLE))
def test_a_partial_snapshot_is_completed(hub, missing):
    hub.cache(WHOLE - {missing})
    locate("owner/name")
    assert hub.cached() == WHOLE


def test_offline_a_snapshot_serves_only_if_nothing_is_known_to_be_missing(hub):
    hub.failure = errors.OfflineModeIsEnabled()
    hub.cache(WHOLE - {"tokenizer.json"})
    with pytest.raises(CastironError, match="HF_HUB_OFFLINE"):
        locate("owner/name")
    hub.cache(WHOLE)
    assert locate("owner/name") == hub.snapshot
    hub.put(hub.repository / "trees" / f"{COMMIT}.json", b'{"files": {"chat_template.jinja": {}}}')
    with pytest.raises(CastironError, match="not fully cached"):
        locate("owner/name")


def refusal(kind, status):
    return kind("refused", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (refusal(errors.GatedRepoError, 403), "gated"),
        (refusal(errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (ConnectionError("no route"), "no route.*Check the network"),
    ],
)
def test_hub_failures_are_explained(hub, failure, message):
    hub.failure = failure
    with pytest.raises(CastironError, match=message):
        locate("owner/name")


def test_pickles_are_refused(hub, tmp_path):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b""}
    (tmp_path / "pytorch_model.bin").touch()
    for source in ("owner/name", tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(CastironError, match="pickle"):
            locate(source)
    assert not hub.snapshot.exists()


def test_local_paths_never_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").touch()
    assert locate("~", weights=False) == tmp_path
    mistakes = dict.fromkeys(["~/model.safetensors", "~/config.json"], "is a file")
    mistakes |= dict.fromkeys(["./absent", "", "absent.gguf", "owner/name:"], "no folder")
    for source, message in mistakes.items():
        with pytest.raises(CastironError, match=message):
            locate(source)
    assert hub.requests == 0


def test_a_cached_model_needs_no_slow_imports():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    locate(model, weights=False)
    script = f"import sys, castiron.checkpoints as c; c.locate({model!r}, weights=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"huggingface_hub.file_download", "ssl"} & set(modules)


def test_any_other_file_is_taken_for_gguf_and_links_stay_links(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "link.gguf").symlink_to("blob")
    (tmp_path / "old.bin").write_bytes(b"GGUF")
    for path in (tmp_path / "blob", tmp_path / "link.gguf", tmp_path / "old.bin"):
        assert locate(path) == locate(str(path), weights=False) == path
        assert has_weights(path) and weights_at_hand(path)


def test_a_folder_stands_for_its_one_gguf_model(tmp_path):
    for name in ("m-00002-of-00002.gguf", "m-00001-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf", "config.json"):
        (tmp_path / name).touch()
    assert locate(tmp_path) == locate(tmp_path, weights=False) == tmp_path / "m-00001-of-00002.gguf"
    assert has_weights(tmp_path) and weights_at_hand(tmp_path)
    (tmp_path / "m-Q8_0-imatrix.gguf").touch()
    with pytest.raises(CastironError, match=r"m-00001-of-00002\.gguf, m-Q8_0-imatrix\.gguf\.$"):
        locate(tmp_path)
    (tmp_path / "adapter_config.json").touch()
    assert locate(tmp_path, weights=False) == tmp_path and not has_weights(tmp_path)
    (tmp_path / "adapter_config.json").rename(tmp_path / "model.safetensors")
    assert locate(tmp_path) == tmp_path


PARTS = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]
QUANTS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-IQ4_NL.gguf", *PARTS]
QUANTS += ["a-Q6_K.gguf", "b-Q6_K.gguf", "m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-Q2_K-00001-of-00002.gguf"]


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q5_0", ["m-q5_0.gguf"]),
        ("a-Q6_K.gguf", ["a-Q6_K.gguf"]),
        ("Q8_0", PARTS),
        ("m-00002-of-00002.gguf", PARTS),
    ],
)
def test_a_tag_picks_one_model_which_is_fetched_once(hub, tag, names):
    hub.files |= dict.fromkeys(QUANTS, b"")
    source = f"owner/name:{tag}"
    assert not weights_at_hand(source)
    assert locate(source, weights=False) == locate(source) == hub.snapshot / names[0]
    assert (hub.revisions, hub.requests) == (dict.fromkeys(names, COMMIT) | {names[0]: None}, 1)
    assert weights_at_hand(source) and not weights_at_hand("owner/name")
    assert locate("owner/name") == hub.snapshot


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (":Q4_K", "no GGUF model tagged Q4_K.*IQ4_NL.*Q4_K_M, UD-Q4_K_M"),
        (":Q4_NL", "no GGUF model"),
        (":Q6_K", r"several.*a-Q6_K\.gguf, b-Q6_K\.gguf\.$"),
        (":Q2_K", "lacks the part m-Q2_K-00002"),
        ("", "several.*BF16"),
    ],
)
def test_a_tag_that_picks_no_one_model_lists_the_choices(hub, tag, message):
    hub.files = dict.fromkeys(QUANTS, b"")
    locate("owner/name:UD-Q4_K_M")
    with pytest.raises(CastironError, match=message):
        locate(f"owner/name{tag}")


def test_a_repository_stands_for_its_one_gguf_model(hub):
    with pytest.raises(CastironError, match="Leave out :Q8_0"):
        locate("owner/name:Q8_0")
    hub.files = dict.fromkeys([*PARTS, *SMALL_FILES, "mmproj-F16.gguf"], b"{}")
    hub.cache([PARTS[0], *SMALL_FILES])
    assert not weights_at_hand("owner/name")
    assert locate("owner/name") == locate("owner/name", weights=False) == hub.snapshot / PARTS[0]
    assert weights_at_hand("owner/name") and hub.requests == 2


def test_what_another_program_cached_serves_if_it_is_exact_or_the_hub_is_away(hub):
    hub.files = dict.fromkeys(QUANTS, b"")
    hub.cache(["m-UD-Q4_K_M.gguf", "m-BF16.gguf"])
    assert (locate("owner/name:bf16").name, hub.requests) == ("m-BF16.gguf", 0)
    hub.failure = errors.OfflineModeIsEnabled()
    assert locate("owner/name:Q4_K_M").name == "m-UD-Q4_K_M.gguf"
    hub.failure = None
    assert locate("owner/name:Q4_K_M").name == "m-Q4_K_M.gguf"


def test_a_cached_gguf_needs_no_slow_imports(hub, tmp_path):
    hub.files = {"m-Q8_0.gguf": b""}
    locate("owner/name")
    script = "import sys, castiron.checkpoints as c; c.locate('owner/name'); c.locate('owner/name:q8_0')"
    command = [sys.executable, "-c", f"{script}; print(*sys.modules)"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    modules = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()
    assert not {"huggingface_hub.file_download", "ssl", "gguf"} & set(modules)
