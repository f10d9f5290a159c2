"""Where a store lives: a local folder, or a prefix in an S3 bucket."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow.fs
from filelock import FileLock

from lanescope.errors import LanescopeError

SPARE = ".spare"
SPARE_BYTES = 4 * 2**20
_OWNER_ONLY = 0o700

PROJECTS = "projects.json"  # It says which folder each project name belongs to.


class Location:
    """File operations on a store. The defaults suit object storage, and `Folder` overrides them."""

    uri: str
    root: str  # As `filesystem` names it.
    filesystem: pyarrow.fs.FileSystem
    delta_options: dict[str, str] | None = None
    local: bool = False

    def read(self, name: str) -> bytes | None:
        try:
            with self.filesystem.open_input_stream(f"{self.root}/{name}") as file:
                return bytes(file.read())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Write a file atomically, so that readers see the old content or the new, never a part."""
        with self.filesystem.open_output_stream(f"{self.root}/{name}") as file:
            file.write(data)

    def listing(self, folder: str) -> list[pyarrow.fs.FileInfo]:
        selector = pyarrow.fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True)
        return [entry for entry in self.filesystem.get_file_info(selector) if entry.is_file]

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{name}")

    def move(self, name: str, to: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.move(f"{self.root}/{name}", f"{self.root}/{to}")

    def draft(self, folder: str) -> Path:
        """Return a local path at which to write a file whose name is not known yet."""
        return Path(tempfile.gettempdir(), f".lanescope-{secrets.token_hex(8)}")

    def keep(self, draft: Path, name: str) -> None:
        """Make a draft durable under its name."""
        with draft.open("rb") as source, self.filesystem.open_output_stream(f"{self.root}/{name}") as sink:
            shutil.copyfileobj(source, sink, 2**22)

    def hold_spare_room(self) -> None:
        """Reserve a little disk space, so that a removal can still be committed when the disk is full."""

    def sync(self, *names: str) -> None:
        """Flush these files to disk. Object storage needs no flush: a write is durable once it is answered."""

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Return a lock between processes. Object storage has none, so writers there rely on conditional commits."""
        return nullcontext()

    def shut_out_older_writers(self, names: Iterable[str]) -> None:
        """Wait for any release from before format 3 to leave these locks, and keep it from taking them again."""

    def free_bytes(self) -> float:
        return float("inf")

    def prepare(self) -> None:
        """Check that a store can be made here."""


class Folder(Location):
    local = True

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().resolve()
        self.root = str(self._path)
        self.uri = self.root
        self.filesystem = pyarrow.fs.LocalFileSystem()

    def replace(self, name: str, data: bytes, *, durable: bool = True) -> None:
        draft = f".{Path(name).name}.{secrets.token_hex(4)}"
        (self._path / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (self._path / draft).write_bytes(data)
            if durable:
                self.sync(draft)
            (self._path / draft).replace(self._path / name)
        finally:
            (self._path / draft).unlink(missing_ok=True)
        if durable:
            self.sync(".")

    def move(self, name: str, to: str) -> None:
        (self._path / to).parent.mkdir(parents=True, exist_ok=True)
        super().move(name, to)

    def draft(self, folder: str) -> Path:
        return self._path / folder / f".draft-{secrets.token_hex(8)}"

    def keep(self, draft: Path, name: str) -> None:
        self.sync(str(draft))
        draft.replace(self._path / name)
        self.sync(str(draft.parent))

    def hold_spare_room(self) -> None:
        if not (self._path / SPARE).exists() and self.free_bytes() > 4 * SPARE_BYTES:
            # The bytes are random, so that no file system can compress them.
            self.replace(SPARE, secrets.token_bytes(SPARE_BYTES), durable=False)

    def sync(self, *names: str) -> None:
        for name in names:
            try:
                descriptor = os.open(self._path / name, os.O_RDONLY)
            except FileNotFoundError:
                continue
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def lock(self, name: str) -> AbstractContextManager[object]:
        return FileLock(self._path / f".{name}.flock")

    def shut_out_older_writers(self, names: Iterable[str]) -> None:
        # Those releases lock these files before they write. With a folder in each one's place, they fail instead.
        for name in names:
            path = self._path / f".{name}.lock"
            if not path.is_dir():
                with FileLock(path):
                    path.unlink()
                    path.mkdir()

    def free_bytes(self) -> float:
        return shutil.disk_usage(self._path).free

    def prepare(self) -> None:
        self._path.mkdir(mode=_OWNER_ONLY, parents=True, exist_ok=True)
        # A folder that was there already may belong to another user, who has then chosen who can read it.
        with suppress(PermissionError):
            if not any(entry.name != "lost+found" for entry in self._path.iterdir()):
                self._path.chmod(_OWNER_ONLY)
        self.sync("..")


class Bucket(Location):
    """A store in S3. It takes the usual AWS_* settings, AWS_ENDPOINT_URL among them."""

    def __init__(self, uri: str) -> None:
        parts = urlsplit(uri)
        if "@" in parts.netloc or parts.query or not parts.netloc:
            message = "a store's address is s3://bucket/prefix. Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            raise LanescopeError("store_unavailable", message)
        self.uri = uri.rstrip("/")
        self.root = self.uri.removeprefix("s3://")
        self._bucket = parts.netloc
        self._endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        # An exporter gives up after 10 s, so an outage must show well before that.
        self.filesystem = pyarrow.fs.S3FileSystem(
            region=region,
            endpoint_override=self._endpoint,
            connect_timeout=2,
            request_timeout=5,
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(2),
        )
        self.delta_options = {
            "aws_region": region,
            "conditional_put": "etag",
            "max_retries": "1",
            "retry_timeout": "3s",
        }
        if self._endpoint:
            insecure = self._endpoint.startswith("http://")
            self.delta_options |= {"aws_endpoint_url": self._endpoint, "allow_http": str(insecure).lower()}

    def prepare(self) -> None:
        if self.filesystem.get_file_info(self._bucket).type == pyarrow.fs.FileType.NotFound:
            raise LanescopeError(
                "store_unavailable", f"the bucket {self._bucket!r} does not exist. Create it first."
            )


def locate(address: str | os.PathLike[str]) -> Location:
    text = os.fspath(address)
    if text.startswith("s3://"):
        return Bucket(text)
    if "://" in text:
        raise LanescopeError("store_unavailable", "a store is a folder or s3://bucket/prefix. Check --store.")
    return Folder(Path(text))
