import io
import shutil

import httpx2
import huggingface_hub
from huggingface_hub import errors

COMMIT = "c0ffee" + "0" * 34


class Hub:
    """Serves one folder under any id, into a cache with the real one's layout."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache
        self.sent = []
        self.error = None
        self.breaks_at = None
        self.bytes_read = 0

    def snapshot_download(self, repo, revision, allow_patterns):
        if self.error:
            raise self.error
        home = self.cache / f"models--{repo.replace('/', '--')}"
        snapshot = home / "snapshots" / COMMIT
        for folder in (snapshot, home / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision != COMMIT:
            (home / "refs" / (revision or "main")).write_text(COMMIT)
        for file in allow_patterns:
            if file == self.breaks_at:
                raise ConnectionResetError("connection reset\nby peer")
            if (self.folder / file).exists() and not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(self.folder / file, snapshot / file)
                self.sent.append(file)
        return str(snapshot)

    def list_repo_files(self, repo, revision):
        if self.error:
            raise self.error
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]

    def hf_hub_download(self, repo, file, revision):
        if not (self.folder / file).exists():
            raise refusal(errors.RemoteEntryNotFoundError)
        self.snapshot_download(repo, revision, [file])

    def open(self, path, mode, revision, cache_type):
        """Stands in for `HfFileSystem.open`."""
        return _RemoteFile(self, (self.folder / path.split("/", 2)[2]).read_bytes())


class _RemoteFile(io.BytesIO):
    def __init__(self, hub, data):
        super().__init__(data)
        self.hub, self.size = hub, len(data)

    def read(self, size=-1):
        data = super().read(size)
        self.hub.bytes_read += len(data)
        return data


def install_hub(folder, cache, monkeypatch):
    hub = Hub(folder, cache)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: hub)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    return hub


def refusal(kind):
    return kind("404\n\nat length", response=httpx2.Response(404, request=httpx2.Request("GET", "/")))
