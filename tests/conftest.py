import json
import os
import shutil

import pytest

from castiron import CastironError
from castiron.runtime.devices import open_backend


def _has_gpu():
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        return bool(open_backend("cuda", 1))
    except CastironError:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and PyTorch may import Triton.
        return False


HAS_GPU = _has_gpu()
os.environ["CASTIRON_DEVICE"] = "cpu"  # Tests of the GPU ask for it.

from models import save_tiny  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Every run compiles its kernels anew, and leaves the user's cache alone, unless it is given one."""
    os.environ["CASTIRON_CACHE"] = os.environ.get("CASTIRON_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama's folder, with no tokenizer."""
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(params=["llama", "gpt2"])
def tiny(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def edited(llama, tmp_path):
    """Copies the tiny Llama, with changes to its config."""

    def edit(**changes):
        folder = shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return edit
