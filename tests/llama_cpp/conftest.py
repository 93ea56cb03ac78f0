import pytest

from tests.llama_cpp.programs import convert
from tests.models.gguf.families import CASES, write_original

WIDTH = 256  # the K-quants and most IQ types need rows of this length


@pytest.fixture(scope="session")
def converted(request, tmp_path_factory):
    """Returns a function that gives a family's checkpoint and its F32 file. All selected families convert at once."""
    folder = tmp_path_factory.mktemp("converted")
    names = {item.callspec.params.get("family") for item in request.session.items if hasattr(item, "callspec")}
    originals = {name: write_original(folder / name, name, WIDTH) for name in sorted(names & CASES.keys())}
    log = convert({folder / f"{name}.gguf": (path, *CASES[name].converter_flags) for name, path in originals.items()})

    def files(family):
        assert (folder / f"{family}.gguf").is_file(), log[-5000:]
        return originals[family], folder / f"{family}.gguf"

    return files
